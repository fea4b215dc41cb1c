"""Every task, by the name that users give it and that checkpoints store."""

from typing import get_args

from uqtool.options.values import TextTask
from uqtool.tasks.answer import Answer
from uqtool.tasks.base import HeadTask, Task
from uqtool.tasks.classification import Classification
from uqtool.tasks.generation import TextGeneration
from uqtool.tasks.multi_label import MultiLabel
from uqtool.tasks.regression import Regression
from uqtool.tasks.structured import StructuredTask
from uqtool.tasks.tokens import Tokens

HEAD_TASKS: dict[str, type[HeadTask]] = {"classification": Classification, "regression": Regression}
# In the order in which they are tried on rows for which no task was named.
STRUCTURED_TASKS: dict[str, type[StructuredTask]] = {
    "answer": Answer,
    "tokens": Tokens,
    "multi-label": MultiLabel,
}
TEXT_TASKS: dict[str, type[Task]] = dict.fromkeys(get_args(TextTask), TextGeneration)


def find_task(name: str) -> type[Task]:
    return TEXT_TASKS.get(name) or STRUCTURED_TASKS.get(name) or find_head_task(name)


def find_head_task(name: str) -> type[HeadTask]:
    return HEAD_TASKS[name]

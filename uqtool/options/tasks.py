"""The registry of tasks, by the name that users give and checkpoints store."""

from typing import get_args

from uqtool.options.values import TextTask

# In the order in which they are tried on rows for which no task was named.
TASKS = {
    "ranking": "uqtool.tasks.ranking.task:Ranking",
    "transcription": "uqtool.tasks.transcription.task:Transcription",
    "detection": "uqtool.tasks.detection.task:Detection",
    "answer": "uqtool.tasks.answers.task:Answers",
    "summarisation": "uqtool.tasks.generation.task:TextGeneration",
    "translation": "uqtool.tasks.generation.task:TextGeneration",
    "language-modelling": "uqtool.tasks.generation.task:TextGeneration",
    "tokens": "uqtool.tasks.tagging.task:Tagging",
    "multi-label": "uqtool.tasks.multi_label.task:MultiLabel",
    "classification": "uqtool.tasks.classification:Classification",
    "regression": "uqtool.tasks.regression:Regression",
}


def head_tasks() -> list[str]:
    """Return the tasks of fit-head. Generated text has no head."""
    return sorted(TASKS.keys() - set(get_args(TextTask)))

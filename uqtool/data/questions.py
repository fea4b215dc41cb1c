"""A model's prompts, from a template over columns or from a column of messages."""

import re
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from uqtool.data.inputs import Items, read_texts
from uqtool.data.lists import read_cells
from uqtool.data.table import Table, plain
from uqtool.errors import InputError
from uqtool.messages import listing
from uqtool.texts import LETTERS, Question

CHOICES = "choices"  # in a template
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


def fields_of(template: str) -> list[str]:
    return list(dict.fromkeys(match[1] for match in _FIELD.finditer(template) if match[1]))


class Prompting(BaseModel, extra="forbid", frozen=True):
    """All that decides what the model is asked and what it answers."""

    template: str = ""
    messages: str | None = None  # a column, in place of the template
    context: str | None = None  # the column that may be cut
    choices: list[str] = []  # one column of lists, or a column for each choice
    answer: str | None = None  # the column of answers that the user brings
    chat: bool = False  # the prompt goes through the model's chat template
    date: str | None = None  # of the fit, as YYYY-MM-DD, if that template prints the date
    max_new_tokens: int

    @property
    def asking(self) -> list[str]:
        """The columns that --input-column may rename."""
        fields = [each for each in fields_of(self.template) if each != CHOICES or not self.choices]
        return [self.messages] if self.messages else fields

    @property
    def columns(self) -> list[str]:
        return [*self.asking, *self.choices, *filter(None, [self.answer])]

    def read(self, table: Table, given: Sequence[str] = ()) -> Items:
        if given and len(given) != len(self.asking):
            raise InputError(
                f"The prompt is made of {listing(self.asking)}. Give --input-column once for "
                "each, in that order."
            )
        names = zip(self.asking, given or self.asking, strict=True)
        columns = {field: table.require(name, "--input-column") for field, name in names}
        if self.messages:
            questions = _conversations(table, columns[self.messages], self.chat)
        else:
            values = {field: read_texts(table, column) for field, column in columns.items()}
            questions = self._filled(values, read_choices(table, self.choices))
        if self.answer:
            if (column := table.find(self.answer)) is None:
                raise InputError(
                    f"This checkpoint judges the answers in a column {self.answer!r}, which "
                    f"{table.name} lacks. Add it."
                )
            answers = read_texts(table, column)
            questions = [x._replace(answer=y) for x, y in zip(questions, answers, strict=True)]
        if empty := {at: "the prompt is empty." for at, x in enumerate(questions) if not str(x)}:
            table.refuse(empty)
        return Items("question", len(table), questions.__getitem__, table.where)

    def _filled(
        self, values: dict[str, list[str]], choices: list[tuple[str, ...]]
    ) -> list[Question]:
        if self.choices:
            lines = (zip(LETTERS, each, strict=False) for each in choices)
            values[CHOICES] = ["\n".join(f"{a}. {b}" for a, b in each) for each in lines]
        places = (m.span() for m in _FIELD.finditer(self.template) if m[1] and m[1] == self.context)
        start, end = next(places, (len(self.template),) * 2)

        def fill(part: str, row: int) -> str:
            return _FIELD.sub(
                lambda found: values[found[1]][row] if found[1] else found[0][0], part
            )

        parts = self.template[:start], self.template[start:end], self.template[end:]
        return [
            Question(fill(parts[0], row), fill(parts[1], row), fill(parts[2], row), choices=each)
            for row, each in enumerate(choices)
        ]


def read_choices(table: Table, columns: Sequence[str]) -> list[tuple[str, ...]]:
    if not columns:
        return [()] * len(table)
    found = [read_cells(table, table.require(name, "the fit's name")) for name in columns]
    rows, problems = [], {}
    for at, cell in enumerate(found[0] if len(found) == 1 else zip(*found, strict=True)):
        if isinstance(cell, dict):  # texts beside their labels, or by letter
            cell = cell["text"] if "text" in cell else list(cell.values())
        items = [x.get("text") if isinstance(x, dict) else x for x in cell or ()]
        texts = ["" if each is None else str(each).strip() for each in items]
        while texts and not texts[-1]:
            texts.pop()
        if isinstance(cell, str) or "" in texts or not 2 <= len(texts) <= len(LETTERS):
            problems[at] = f"{listing(columns)} must list 2 to 26 choices, with none left empty."
        rows.append(tuple(texts))
    if problems:
        table.refuse(problems)
    return rows


def _conversations(table: Table, column: str, chat: bool) -> list[Question]:
    questions, problems = [], {}
    for at, cell in enumerate(read_cells(table, column)):
        turns = [_turn(each) for each in cell] if isinstance(cell, list) else []
        if not turns or not all(role and text for role, text in turns):
            problems[at] = f"{column!r} must list messages, each with a role and a text as content."
        elif turns[-1][0] == "assistant":
            problems[at] = (
                f"{column!r} ends with the assistant's turn. Move that to a column of its own, "
                "and name it with --answer-column, or with --label-column if it is the reference."
            )
        elif chat:
            questions.append(Question(turns[-1][1], history=tuple(turns[:-1])))
        else:
            lines = "".join(f"{role.capitalize()}: {text}\n" for role, text in turns)
            questions.append(Question(f"{lines}Assistant:"))
    if problems:
        table.refuse(problems)
    return questions


def _turn(message: Any) -> tuple[str, str]:
    if not isinstance(message, dict):
        return "", ""
    role = plain(str(message.get("role") or message.get("from") or ""))
    text = message.get("content") or message.get("value")
    if isinstance(text, list) and all(isinstance(x, dict) and x.get("text") for x in text):
        text = "\n".join(part["text"] for part in text)
    return ROLES.get(role, role), text if isinstance(text, str) else ""

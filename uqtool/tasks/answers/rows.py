"""Questions, from a template over columns or from messages, and their references or grades."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel

from uqtool.data.inputs import Items, read_texts
from uqtool.data.labels import cell_text, label_key
from uqtool.data.lists import read_cells
from uqtool.data.names import normalise_name
from uqtool.data.nested import only_item
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.messages import listing

CHOICES = "choices"  # in a template
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"

GRADES = dict.fromkeys(("1", "true", "yes", "y", "correct", "right", "pass"), True) | dict.fromkeys(
    ("0", "false", "no", "n", "incorrect", "wrong", "fail"), False
)


class Question(NamedTuple):
    """The prompt is `before + context + after`, of which only the context may be cut."""

    before: str
    context: str = ""
    after: str = ""
    history: tuple[tuple[str, ...], ...] = ()  # turns before the user's, or all if it is not last
    choices: tuple[str, ...] = ()  # the prompt lists them already
    answer: str | None = None  # if the user brings it

    def __str__(self) -> str:
        context = self.context if len(self.context) <= 120 else f"{self.context[:119]}…"
        return self.before + context + self.after or (self.history[-1][1] if self.history else "")


class Logged(NamedTuple):
    """An answer that an API wrote, with no prompt."""

    answer: str
    steps: tuple[tuple[float, float, float], ...]  # as `sequence_statistics` takes them
    is_cut: bool = False
    before: str = ""
    after: str = ""

    def __str__(self) -> str:
        return self.answer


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
    whole_turn: bool = False  # an answer runs to the end of its turn, and not of its first line
    extracts: bool = False  # the answer is a span of the context
    logprobs: str | None = None  # the column that an API's log-probabilities are in
    alternatives: int = 0  # of each token, that are read there

    @property
    def asking(self) -> list[str]:
        """The columns that --input-column may rename."""
        fields = [each for each in fields_of(self.template) if each != CHOICES or not self.choices]
        return [self.messages] if self.messages else fields

    @property
    def columns(self) -> list[str]:
        return [*self.asking, *self.choices, *filter(None, [self.logprobs, self.answer])]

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
        if not turns or not all(role and any(parts) for role, *parts in turns):
            problems[at] = f"{column!r} must list messages, each with a role and a text as content."
        elif turns[-1][0] == "assistant":
            problems[at] = (
                f"{column!r} ends with the assistant's turn. Move that to a column of its own, "
                "and name it with --answer-column, or with --label-column if it is the reference."
            )
        elif chat:
            asked = turns.pop()[1] if turns[-1][0] == "user" else ""
            questions.append(Question(asked, history=tuple(turns)))
        else:
            lines = "".join(f"{role.capitalize()}: {' '.join(parts)}\n" for role, *parts in turns)
            questions.append(Question(f"{lines}Assistant:"))
    if problems:
        table.refuse(problems)
    return questions


def _turn(message: Any) -> tuple[str, ...]:
    if not isinstance(message, dict):
        return "", ""
    role = normalise_name(str(message.get("role") or message.get("from") or ""))
    text = message.get("content") or message.get("value")
    if isinstance(text, list) and all(isinstance(x, dict) and x.get("text") for x in text):
        text = "\n".join(part["text"] for part in text)
    turn = ROLES.get(role, role), text if isinstance(text, str) else ""
    names = ("tool_calls", "tool_call_id", "name") if role == "tool" else ("tool_calls",)
    more = {name: message[name] for name in names if message.get(name)}
    return (*turn, json.dumps(more, ensure_ascii=False, default=str)) if more else turn


def read_references(
    table: Table, column: str, *, may_be_empty: bool = False
) -> list[tuple[str, ...]]:
    found = [tuple(dict.fromkeys(_texts(cell))) for cell in read_cells(table, column)]
    problem = f"{column!r} holds no reference answer. Give it one, or remove the row."
    if problems := {at: problem for at, each in enumerate(found) if not (each or may_be_empty)}:
        table.refuse(problems)
    return found


def _texts(cell: Any) -> list[str]:
    if isinstance(cell, dict):
        cell = [cell.get(key) for key in ("text", "value", "aliases")]
    if isinstance(cell, list):
        return [text for each in cell for text in _texts(each)]
    return [text] if (text := cell_text(cell)) else []


def read_grades(table: Table, column: str, renamed: Mapping[str, str]) -> list[bool]:
    texts = [cell_text(only_item(cell)) or "" for cell in table.column(column).to_pylist()]
    grades = [GRADES.get(label_key(renamed.get(text, text))) for text in texts]
    if problems := {
        at: f"{column!r} is {texts[at]!r}. Write true or false, or pass --label-map GRADE=true."
        for at, each in enumerate(grades)
        if each is None
    }:
        table.refuse(problems)
    return list(map(bool, grades))


def read_keys(table: Table, column: str, choice_columns: Sequence[str]) -> list[int]:
    """Return each row's right choice. One way of reading the keys must suit every row."""
    keys = [label_key(cell_text(cell) or "") for cell in table.column(column).to_pylist()]
    choices = read_choices(table, choice_columns)
    cells = read_cells(table, table.require(choice_columns[0], "the fit's name"))
    own = [cell.get("label") if isinstance(cell, dict) else None for cell in cells]
    ways: dict[str, Callable[[int], Sequence[Any]]] = {
        "labels": lambda row: own[row] or (),
        "letters": lambda _: LETTERS,
        "letters in brackets": lambda _: [f"({each})" for each in LETTERS],
        "the choices' texts": lambda row: choices[row],
        "places from 0": lambda _: range(len(LETTERS)),
        "places from 1": lambda _: range(1, len(LETTERS) + 1),
    }

    def place(names: Sequence[Any], row: int) -> int | None:
        spelt = [label_key(cell_text(each) or "") for each in names[: len(choices[row])]]
        return spelt.index(keys[row]) if keys[row] in spelt else None

    readings = {way: [place(names(r), r) for r in range(len(keys))] for way, names in ways.items()}
    whole = {way: each for way, each in readings.items() if None not in each}
    if not whole:
        best = min(readings.values(), key=lambda each: each.count(None))
        problem = f"{column!r} names no choice. Give the right one's letter."
        table.refuse({at: problem for at, each in enumerate(best) if each is None})
    way, found = next(iter(whole.items()))
    if way not in ("labels", "letters") and any(each != found for each in whole.values()):
        raise InputError(
            f"{table.name}: {column!r} could hold {listing(whole)}. Write the keys as letters."
        )
    return [each for each in found if each is not None]

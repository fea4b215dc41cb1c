"""Answers that no language model here writes: an API's, and an extractive model's spans."""

from collections.abc import Sequence

from uqtool.data.inputs import Items, read_texts
from uqtool.data.nested import only_item
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.messages import note
from uqtool.tasks.answers.logprobs import CUT_OFF, alternatives, figures, read_steps, spelt
from uqtool.tasks.answers.rows import Logged, Prompting, Question


def logged_prompting(table: Table, column: str, answer: str | None) -> Prompting:
    count = min(map(alternatives, read_steps(table, column)))
    note(f"Log-probabilities: {column}, with {count or 'no'} alternatives for each token.")
    return Prompting(logprobs=column, alternatives=count, answer=answer, max_new_tokens=0)


def read_logged(prompting: Prompting, table: Table, given: Sequence[str]) -> Items:
    column = table.require(given[0] if given else str(prompting.logprobs), "--input-column")
    steps, count = read_steps(table, column), prompting.alternatives
    if few := [at for at, each in enumerate(steps) if alternatives(each) < count]:
        fix = (
            f"has fewer than the fit's {count} alternatives a token. Ask for top_logprobs={count}."
        )
        table.refuse(dict.fromkeys(few, f"{column!r} {fix}"))
    answers: Sequence[str | None] = list(map(spelt, steps))
    if prompting.answer:
        answers = read_texts(table, table.require(prompting.answer, "the fit's name"))
    cuts = (bool(CUT_OFF.search(str(cell))) for cell in table.column(column).to_pylist())
    rows = [
        Logged(x or "", figures(y, count), z) for x, y, z in zip(answers, steps, cuts, strict=True)
    ]
    return Items("question", len(table), rows.__getitem__, table.where)


def read_passages(prompting: Prompting, table: Table, given: Sequence[str]) -> Items:
    """A context stays as it was written, so that offsets count its own characters."""
    if len(given) not in (0, 2):
        raise InputError("Give --input-column for the context, and then for the question.")
    context, question = (table.require(x, "--input-column") for x in given or prompting.asking)
    if empty := [at for at, each in enumerate(read_texts(table, context)) if not each]:
        table.refuse(dict.fromkeys(empty, f"{context!r} is empty. Give it some text."))
    cells = table.column(context).to_pylist()
    contexts = (table.as_written(str(only_item(x)), at) for at, x in enumerate(cells))
    rows = list(map(Question, read_texts(table, question), contexts))
    return Items("question", len(table), rows.__getitem__, table.where)

"""An API's token log-probabilities, as OpenAI, vLLM and Gemini give them, in place of a model."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from uqtool.backbones.features import Features, FeatureSource
from uqtool.data.inputs import Items, read_texts
from uqtool.data.lists import read_cells
from uqtool.data.table import Table
from uqtool.messages import note
from uqtool.tasks.answers.answering import sequence_statistics
from uqtool.tasks.answers.rows import Logged, Prompting

FLOOR = -30.0  # OpenAI writes -9999 for a token outside its top 20
ROUNDING = 1e-4
ROWS_AT_ONCE = 1024
# The keys that lead from a whole reply, or a line of a batch's output, to its tokens.
WRAPPERS = (
    *("response", "body", "choices", "outputs", "candidates", "completionprobabilities"),
    *("logprobsresult", "logprobs", "content"),
)
CUT_OFF = re.compile(r"(finish|done|stop)?_?(reason|type)\W+(length|max_\w*tokens|limit)\W", re.I)
END_TOKEN = re.compile(r"(<[|｜][^<>]+[|｜]>|</s>|<eos>|<end_of_turn>)\s*$")  # as vLLM lists it
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, StopIteration, RuntimeError)


class Step(NamedTuple):
    token: str | None
    logprob: float
    top: tuple[float, ...]  # the likeliest tokens', among which this one may be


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
        Logged(x or "", token_statistics(y, count), z)
        for x, y, z in zip(answers, steps, cuts, strict=True)
    ]
    return Items("question", len(table), rows.__getitem__, table.where)


def read_steps(table: Table, column: str) -> list[list[Step]]:
    found, problems = [], {}
    for at, cell in enumerate(read_cells(table, column)):
        try:
            steps = list(_steps(cell))
        except MALFORMED:
            steps = []
        if not steps:
            problems[at] = (
                f"{column!r} holds no tokens' log-probabilities in a known form; a refusal has "
                "none. Keep the API's `logprobs` as they come, or as a list of numbers."
            )
        elif not all(x <= ROUNDING for each in steps for x in (each.logprob, *each.top)):
            problems[at] = (
                f"{column!r} has a value that is no log-probability, as those are not above 0."
            )
        found.append(steps)
    if problems:
        table.refuse(problems)
    return found


def _steps(cell: Any, ids: Any = None) -> Iterator[Step]:
    if isinstance(cell, dict):
        yield from _steps_in(_plain(cell))
        return
    for at, each in enumerate(cell):
        if each is None and at == 0:  # nothing predicts the first token of an echoed prompt
            continue
        if not isinstance(each, dict):
            yield Step(None, float(each), ())
        elif "logprob" in each:
            top = tuple(float(x["logprob"]) for x in each.get("top_logprobs") or ())
            yield Step(_spelling(each), float(each["logprob"]), top)
        elif all(map(str.isdigit, map(str, each))):
            entries = {str(key): x for key, x in each.items() if x is not None}
            yield _vllm_step(entries, ids and ids[at], len(each))
        else:  # the first of several choices, or the text among a reply's parts
            yield from _steps(next(x for x in cell if any(map(_plain(x).get, WRAPPERS))))
            return


def _plain(cell: dict[str, Any]) -> dict[str, Any]:
    """A REST API and its Python client spell one key in two ways."""
    return {key.replace("_", "").lower(): x for key, x in cell.items() if x is not None}


def _steps_in(cell: dict[str, Any]) -> Iterator[Step]:
    if "tokenlogprobs" in cell:  # the completions API, whose alternatives go by their texts
        values = cell["tokenlogprobs"]
        columns = (cell.get(key) or [None] * len(values) for key in ("tokens", "toplogprobs"))
        for value, token, top in list(zip(values, *columns, strict=True))[values[0] is None :]:
            yield Step(token, float(value), tuple(x for x in (top or {}).values() if x is not None))
    elif "chosencandidates" in cell:
        tops = cell.get("topcandidates") or [{"candidates": []}] * len(cell["chosencandidates"])
        for own, top in zip(cell["chosencandidates"], tops, strict=True):
            values = tuple(_plain(x).get("logprobability", 0.0) for x in top["candidates"])
            yield Step(own["token"], _plain(own).get("logprobability", 0.0), values)
    else:
        key = next(key for key in (*WRAPPERS, "output") if isinstance(cell.get(key), dict | list))
        yield from _steps(cell[key], cell.get("tokenids"))


def _spelling(token: dict[str, Any]) -> str | None:
    """A token may be a part of a character, so its bytes stay bytes until all are joined."""
    if token.get("bytes"):
        return bytes(token["bytes"]).decode(errors="surrogateescape")
    return token.get("token")


def _vllm_step(entries: dict[str, Any], chosen: int | None, written: int) -> Step:
    """vLLM lists the sampled token first, whatever its rank. Parquet loses that order."""
    if chosen is None and written > len(entries):
        raise ValueError
    own = next(iter(entries.values())) if chosen is None else entries[str(chosen)]
    top = tuple(x["logprob"] for x in entries.values() if (x.get("rank") or 0) <= len(entries))
    return Step(own.get("decoded_token"), float(own["logprob"]), top)


def spelt(steps: list[Step]) -> str | None:
    if any(each.token is None for each in steps):
        return None
    text = END_TOKEN.sub("", "".join(str(each.token) for each in steps))
    return text.encode(errors="surrogateescape").decode(errors="replace").strip()


def alternatives(steps: list[Step]) -> int:
    """An API may list fewer where the rest are all but impossible, so the most of a row counts."""
    return max(len(each.top) for each in steps)


def token_statistics(steps: list[Step], count: int) -> tuple[tuple[float, float, float], ...]:
    """Return each token's log-probability, the entropy, and its lead over the best other token.

    The entropy is of the `count` likeliest, with the rest as one outcome.
    """
    found = []
    for _, own, top in steps:
        own = min(max(own, FLOOR), 0)
        best = [min(max(x, FLOOR), 0) for x in sorted(top, reverse=True)[:count]]
        chances = [*map(math.exp, best), 1 - sum(map(math.exp, best))]
        rivals = best[1:] if best and abs(best[0] - own) < ROUNDING else best
        entropy = -sum(x * math.log(x) for x in chances if x > 0)
        found.append((own, entropy, own - max(rivals, default=FLOOR)) if count else (own, 0.0, 0.0))
    return tuple(found)


class LogprobReader(FeatureSource):
    def features(self, items: Items, name: str, /, *, cached: bool = True) -> Features:
        parts, replies = [], [items[row] for row in range(len(items))]
        for start in range(0, len(replies), ROWS_AT_ONCE):
            rows = [torch.tensor(each.steps) for each in replies[start : start + ROWS_AT_ONCE]]
            is_real = pad_sequence([torch.ones(len(each), dtype=torch.bool) for each in rows], True)
            parts.append(sequence_statistics(pad_sequence(rows, True), is_real))
        statistics = torch.cat(parts)
        layers = {"statistics": statistics, "truncated": torch.tensor([x.is_cut for x in replies])}
        # Outliers are told by direction, and signed logarithms keep a long answer from ruling that.
        return Features(statistics.sign() * statistics.abs().log1p(), layers)

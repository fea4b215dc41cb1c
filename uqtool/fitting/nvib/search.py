"""The paper's ways to set NVIB: take the user's taus, or search them on validation rows."""

from collections.abc import Callable, Mapping
from functools import cache, partial

import numpy as np
from torch import Tensor
from torch.nn.functional import cross_entropy

from uqtool import distributed
from uqtool.data.rows import Rows
from uqtool.errors import InputError
from uqtool.fitting.nvib.models import Model, TextGenerator, units_of
from uqtool.messages import progress
from uqtool.metrics.estimates import Array
from uqtool.metrics.generation import bleu_counts, corpus_bleu, rouge_l
from uqtool.metrics.scripts import bleu_tokeniser
from uqtool.nvib import GROUPS, Nvib, Setting, Tau, Taus, search
from uqtool.nvib.pattern_search import SearchResult
from uqtool.options.commands import NvibOptions

GivenTaus = dict[str | None, dict[str, float]]


def given_taus(options: NvibOptions) -> GivenTaus:
    """Return the values of --tau-alpha and --tau-sigma by group; `None` stands for every group."""
    given: GivenTaus = {}
    for name, entries in (("alpha", options.tau_alpha), ("sigma", options.tau_sigma)):
        for entry in entries:
            group, _, number = entry.strip().lower().rpartition("=")
            values = given.setdefault(group.strip() or None, {})
            try:
                if name in values or group.strip() not in ("", *GROUPS):
                    raise ValueError
                values[name] = float(number.replace(".inf", "inf"))
            except ValueError:
                raise InputError(
                    f"--tau-{name} {entry} must be NUMBER or GROUP=NUMBER, once for each group: "
                    f"{', '.join(GROUPS)}."
                ) from None
            Tau(**values)
    return given


def taus_for(given: GivenTaus, groups: tuple[str, ...]) -> Taus:
    """Return the given taus for a model with these groups."""
    if absent := [group for group in given if group and group not in groups]:
        raise InputError(f"This model has no {absent[0]} attention, only {', '.join(groups)}.")
    return Taus.of({each: Tau(**given.get(None, {}) | given.get(each, {})) for each in groups})


def solve(model: Model, nvib: Nvib, rows: Rows, settings: Mapping[str, Setting]) -> Taus:
    """Return the taus for these settings. One process finds them, so that all get the same."""
    return distributed.shared_out(1, lambda _: [nvib.solve(settings, lambda: model.run(rows))])[0]


def search_taus(
    model: Model,
    scored_model: Callable[[], Model],  # under a trial's taus, as each may fit its own probe
    nvib: Nvib,
    rows: Rows,
    metric: str,
    trials: int,
    seed: int,
) -> SearchResult:
    """Return the search's result on these rows, where related rows count as one."""
    units, model_for = units_of(rows), cache(lambda _: scored_model())
    tokeniser = (
        bleu_tokeniser(rows.targets) if metric == "bleu" and rows.targets is not None else ""
    )

    def score(taus: Taus, indices: list[int]) -> Array:
        chosen = np.sort(np.concatenate([units[index] for index in indices]))
        with nvib.using(taus):
            found = _statistics(model_for(taus), taus, rows.take(chosen), metric, tokeniser)
        return np.stack([found[chosen.searchsorted(units[i])].mean(axis=0) for i in indices])

    with progress("Searching the taus", trials + 1) as advance:
        return search(
            score,
            partial(solve, model, nvib, rows.sample(model.measured_rows, seed)),
            groups=nvib.groups,
            rows=len(units),
            in_order=rows.relations.times is not None,
            trials=trials,
            reduce=partial(_loss, metric),
            seed=seed,
            progress=lambda trial: advance(1),
        )


def _statistics(model: Model, taus: Taus, rows: Rows, metric: str, tokeniser: str) -> Array:
    """Return each row's overlap with its reference, or its losses and their number of labels."""
    if metric == "accuracy":
        return model.scores(rows, lambda logits, labels: [bool(logits.argmax() != labels), 1])
    if not isinstance(model, TextGenerator):
        # Each trial gets its own temperature, or the search would only find a costly way to soften.
        return model.scores(rows)
    model.reader.encoder_state = taus.encoder
    try:
        if metric not in ("rouge_l", "bleu"):
            return model.scores(rows, _token_nll)
        assert rows.targets is not None
        texts = model.generate(rows), rows.targets.tolist()
        return bleu_counts(*texts, tokeniser) if metric == "bleu" else rouge_l(*texts)
    finally:
        model.reader.encoder_state = None


def _token_nll(logits: Tensor, labels: Tensor) -> list[float]:
    nll = cross_entropy(logits.float(), labels, reduction="none")
    return [float(nll.double().sum()), len(labels)]


def _loss(metric: str, statistics: Array) -> float:
    means = statistics.mean(axis=0)
    if metric in ("rouge_l", "bleu"):
        return -float(corpus_bleu(means) if metric == "bleu" else means)
    return float(means[:-1].min() / means[-1])

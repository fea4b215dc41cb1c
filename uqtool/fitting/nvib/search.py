"""The paper's ways to set NVIB: take the user's taus, or search them on validation rows.

A pattern search climbs from identity over ladders of prior mass and tau_sigma. Half of the rows
choose, in three growing stages; the other half only confirm the winner against identity.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy

from uqtool import distributed
from uqtool.data.rows import Rows
from uqtool.errors import InputError
from uqtool.fitting.nvib.models import Model, TextGenerator, units_of
from uqtool.messages import progress
from uqtool.metrics.estimates import Array
from uqtool.metrics.generation import bleu_counts, bleu_tokeniser, corpus_bleu, rouge_l
from uqtool.nvib import GROUPS, Nvib, Setting, Tau, Taus
from uqtool.options.commands import NvibOptions

PRIOR_MASSES = (0.0, 0.03, 0.1, 0.2, 0.3, 0.4)
TAU_SIGMAS = (0.0, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5)
FEWEST_ROWS = 20

_FEWEST_STAGE_ROWS = 12
_JACKKNIFE_FOLDS = 10
_RESAMPLES = 1000

Point = tuple[int, ...]  # a rung of each ladder: mass and sigma of one group, then of the next
GivenTaus = dict[str | None, dict[str, float]]


@dataclass(frozen=True)
class Trial:
    number: int  # 0 is identity
    settings: dict[str, Setting]
    taus: Taus
    rows: int  # how many it was scored on
    loss: float | None  # on those rows; none if it was not finite
    identity_loss: float  # on the same rows
    outcome: Literal["best so far", "no better", "dropped"]


@dataclass(frozen=True)
class Confirmation:
    """The best trial or the fit against identity, on rows that did not choose it."""

    rows: int
    identity_loss: float | None
    loss: float | None
    gain: float | None  # identity_loss − loss
    gain_at_least: float | None  # its one-sided lower bound
    confidence: float
    confirmed: bool


@dataclass(frozen=True)
class SearchResult:
    taus: Taus  # the best trial's if it was confirmed, else identity
    best_trial: int
    trials: list[Trial]
    confirmation: Confirmation | None  # none if no trial beat identity

    def to_json(self) -> dict[str, Any]:
        trials = [asdict(trial) | {"taus": trial.taus.to_json()} for trial in self.trials]
        return asdict(self) | {"taus": self.taus.to_json(), "trials": trials}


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


def solve_once(model: Model, nvib: Nvib, rows: Rows, settings: Mapping[str, Setting]) -> Taus:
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
            partial(solve_once, model, nvib, rows.sample(model.measured_rows, seed)),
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


def search(
    score: Callable[[Taus, list[int]], ArrayLike],
    solve: Callable[[Mapping[str, Setting]], Taus],
    *,
    groups: Sequence[str],
    rows: int,
    in_order: bool = False,
    trials: int = 20,
    reduce: Callable[[Array], Any] = np.mean,
    confidence: float = 0.9,
    seed: int = 0,
    progress: Callable[[Trial], object] | None = None,
) -> SearchResult:
    """Return the taus with the lowest loss, or identity unless unused rows confirm their gain.

    `score(taus, indices)` returns statistics, one entry or array per validation row, and `reduce`
    turns those of any rows into a loss, lower being better. `solve` turns settings into taus.
    `trials` counts candidates besides identity. With `in_order`, the later rows confirm.

    Every trial is scored on the same few lists of indices, and most keep the best trial's
    `taus.encoder`, so encoder outputs can be cached under those two.
    """
    if rows < FEWEST_ROWS:
        raise InputError(
            f"The search has {rows} validation rows and needs at least {FEWEST_ROWS}. "
            "Give more rows, or set the taus yourself."
        )
    if trials < 1 or not groups:
        raise InputError("The search has nothing to try. Give at least one trial and one group.")
    if not 0.5 <= confidence < 1:
        raise InputError(f"The confidence is {confidence}. Give 0.5 or more, below 1.")

    row_seed, move_seed, bootstrap_seed = np.random.default_rng(seed).spawn(3)
    stages, unused = _split_rows(rows, row_seed, in_order)
    scorer = _Scorer(score, reduce)
    identity = np.concatenate([scorer.statistics(Taus(), stage) for stage in stages])
    history: list[Trial] = []

    def record(settings: dict[str, Setting], taus: Taus, seen: Array, outcome: Any) -> None:
        baseline = scorer.identity_loss(identity[: len(seen)])
        loss = finite_or_none(scorer.loss(seen))
        history.append(Trial(len(history), settings, taus, len(seen), loss, baseline, outcome))
        if progress is not None:
            progress(history[-1])

    walk = _Walk(groups, move_seed)
    record(walk.settings(walk.best), Taus(), identity, "best so far")
    best, best_statistics = history[0], identity
    for point in itertools.islice(walk.candidates(), trials):
        settings = walk.settings(point)
        taus = solve(settings)
        seen = scorer.race(taus, stages, best_statistics)
        if len(seen) < len(identity):
            record(settings, taus, seen, "dropped")
        elif scorer.loss(seen) < scorer.loss(best_statistics):
            record(settings, taus, seen, "best so far")
            walk.best, best, best_statistics = point, history[-1], seen
        else:
            record(settings, taus, seen, "no better")

    if best.number == 0:
        return SearchResult(Taus(), 0, history, None)
    confirmation = scorer.confirm(best.taus, unused, confidence, bootstrap_seed)
    taus = best.taus if confirmation.confirmed else Taus()
    return SearchResult(taus, best.number, history, confirmation)


def _split_rows(
    rows: int, generator: np.random.Generator, in_order: bool
) -> tuple[list[list[int]], list[int]]:
    """Return the rows that each stage adds, and those held back."""
    choosing, unused = np.array_split(
        np.arange(rows) if in_order else generator.permutation(rows), 2
    )
    choosing = generator.permutation(choosing) if in_order else choosing
    ends = [end for end in (len(choosing) // 4, len(choosing) // 2) if end >= _FEWEST_STAGE_ROWS]
    return [sorted(stage.tolist()) for stage in np.split(choosing, ends)], sorted(unused.tolist())


def finite_or_none(number: float) -> float | None:
    return number if math.isfinite(number) else None


class _Walk:
    """Proposes new points next to `best`, which the search moves as it finds better ones."""

    def __init__(self, groups: Sequence[str], generator: np.random.Generator) -> None:
        self.groups = groups
        self.generator = generator
        self.best: Point = (0, 0) * len(groups)
        self.tried = {self.best}
        self.top = np.tile([len(PRIOR_MASSES) - 1, len(TAU_SIGMAS) - 1], len(groups))

    def settings(self, point: Point) -> dict[str, Setting]:
        rungs = zip(self.groups, point[::2], point[1::2], strict=True)
        return {name: Setting(PRIOR_MASSES[mass], TAU_SIGMAS[sigma]) for name, mass, sigma in rungs}

    def candidates(self) -> Iterator[Point]:
        single = np.eye(len(self.best), dtype=int)
        masses, sigmas = single[::2], single[1::2]
        all_sigmas, all_masses = sigmas.sum(axis=0), masses.sum(axis=0)
        # Long steps first, since the low rungs often change too little to tell from noise. Mass
        # starts group by group: it can help in one group and do great harm in another.
        yield from self._sweep([2 * all_sigmas, *(2 * masses), all_sigmas, *(2 * sigmas)])
        start = None
        while start != self.best:
            start = self.best
            yield from self._sweep([*masses, *sigmas, all_sigmas, all_masses])
        # No single move helps. What is left goes on joint moves, ever further afield.
        spread = 1.0
        while len(self.tried) < np.prod(self.top + 1):
            start = self.best
            yield from self._follow(self.generator.normal(0, spread, len(start)).round())
            if start != self.best:
                yield from self._sweep([*masses, *sigmas])
            spread = min(1.05 * spread, float(self.top.max()))

    def _sweep(self, moves: list[NDArray]) -> Iterator[Point]:
        for move in moves:
            start = self.best
            yield from self._follow(move)
            if start == self.best:
                yield from self._follow(-move)

    def _follow(self, move: NDArray) -> Iterator[Point]:
        """Repeat a move for as long as it wins."""
        while True:
            point = tuple(np.clip(np.add(self.best, move), 0, self.top).astype(int).tolist())
            if point in self.tried:
                return
            self.tried.add(point)
            yield point
            if self.best != point:
                return


@dataclass(frozen=True)
class _Scorer:
    """The caller's functions, and the comparisons made with them."""

    score: Callable[[Taus, list[int]], ArrayLike]
    reduce: Callable[[Array], Any]

    def statistics(self, taus: Taus, rows: list[int]) -> Array:
        statistics = np.asarray(self.score(taus, list(rows)), dtype=np.float64)
        if statistics.shape[:1] != (len(rows),):
            raise InputError(
                f"Scoring {len(rows)} rows gave shape {statistics.shape}. Return one entry a row."
            )
        return statistics

    def loss(self, statistics: Array) -> float:
        """Return the loss; one that is not finite counts as the worst."""
        loss = math.nan if np.isnan(statistics).any() else float(self.reduce(statistics))
        return loss if math.isfinite(loss) else math.inf

    def identity_loss(self, statistics: Array) -> float:
        if (loss := self.loss(statistics)) == math.inf:
            raise InputError(
                "The original model's loss on the validation rows is not finite. "
                "Check the rows, and run the model in bfloat16 or float32."
            )
        return loss

    def race(self, taus: Taus, stages: list[list[int]], best: Array) -> Array:
        """Return the statistics by stage, until a trial is a standard error behind the best."""
        seen = self.statistics(taus, stages[0])
        for stage in stages[1:]:
            if self._is_behind(seen, best[: len(seen)]):
                break
            seen = np.concatenate([seen, self.statistics(taus, stage)])
        return seen

    def _is_behind(self, trial: Array, best: Array) -> bool:
        lag = self.loss(trial) - self.loss(best)
        if not 0 < lag < math.inf:
            return lag == math.inf
        # A jackknife, since the loss need not be a mean over rows.
        fold = np.arange(len(trial)) % _JACKKNIFE_FOLDS
        kept = [fold != left_out for left_out in range(_JACKKNIFE_FOLDS)]
        lags = [self.loss(trial[rows]) - self.loss(best[rows]) for rows in kept]
        return bool(lag > np.std(lags) * math.sqrt(_JACKKNIFE_FOLDS - 1))

    def confirm(
        self, taus: Taus, rows: list[int], confidence: float, generator: np.random.Generator
    ) -> Confirmation:
        identity, trial = self.statistics(Taus(), rows), self.statistics(taus, rows)
        identity_loss, loss = self.identity_loss(identity), self.loss(trial)
        if loss == math.inf:
            return Confirmation(len(rows), identity_loss, None, None, None, confidence, False)
        resamples = generator.integers(len(rows), size=(_RESAMPLES, len(rows)))
        gains = [self.loss(identity[each]) - self.loss(trial[each]) for each in resamples]
        bound = float(np.quantile(gains, 1 - confidence))
        gain = identity_loss - loss
        confirmed = gain > 0 and bound > 0
        return Confirmation(
            len(rows), identity_loss, loss, gain, finite_or_none(bound), confidence, confirmed
        )

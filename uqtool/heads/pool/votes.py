"""Adding the voters to any classifier, where held-out rows favour that. No row is stored."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from uqtool.heads.base import Fit, FitData, Frozen, Linear
from uqtool.heads.core.calibration import fit_shares
from uqtool.heads.core.folds import SMALLEST_GAIN, Fold, held_out_for, held_out_rows, make_folds
from uqtool.heads.pool.space import Pool
from uqtool.heads.pool.voters import Voters
from uqtool.heads.predictions import ClassPrediction
from uqtool.metrics.estimates import Z, design_effect

FEWEST_LABELS, ENOUGH_LABELS = 20, 100
MOST_VOTES = 2**22  # labelled rows × classes; with more, a pool has nothing to add
HEAD_SHARE = 1 / 3
FLOOR = -12.0  # of the head's log-probabilities, which rule out a class that had no row
NEXT_LABELS = 100
USUAL_POWER, POWER_SPREAD = 0.25, 0.15  # of the labels, by which NLL falls


@dataclass(frozen=True)
class Unlabelled:
    """What a fit knows besides its labelled rows."""

    pool: Pool | None = None
    names: Tensor | None = None  # (classes, width): each class's name, as a row's features
    reader: Frozen | None = None  # makes such features of a last layer and its depths

    def features(self, data: FitData) -> Tensor:
        if self.reader is None:
            return data.features
        return self.reader(data.features.cpu(), data.layers["depths"].cpu())


class Votes(Frozen):
    """All the voters, summed to one layer."""

    layer: Linear
    share: Tensor  # of the head's own log-probabilities
    tabular: Tensor

    def __post_init__(self) -> None:
        self._tabular = bool(self.tabular)

    def logits(self, features: Tensor) -> Tensor:
        return self.layer(features if self._tabular else normalize(features.float()))

    def forward(self, prediction: ClassPrediction, logits: Tensor) -> ClassPrediction:
        own = self.share * prediction.log_probs.clamp_min(FLOOR)
        return prediction.with_logits(logits.double() + own)


def with_votes(data: FitData, fit: Fit) -> tuple[Votes | None, Fit]:
    """Return the votes to add to the fit's head, if any, and the fit's held-out rows with them."""
    if (voters := _voters(data)) is None:
        return None, fit
    folds, device = _folds(data), data.targets.device
    rows = held_out_rows(folds)
    own, truth = held_out_for(fit, rows.to(device)), voters.labels[rows]
    votes, start, panel = voters.cross_fitted(folds)
    votes = torch.cat([votes, own.log_probs.cpu().clamp_min(FLOOR)[..., None]], dim=2)
    start = torch.cat([(1 - HEAD_SHARE) * start, start.new_tensor([HEAD_SHARE])])
    # A dozen shares would flatter the rows that they were fitted on.
    parts = [torch.isin(rows, each.held_out) for each in folds]
    logits = torch.cat([votes[x] @ fit_shares(votes[~x], truth[~x], start) for x in parts])

    gains = own.nll(truth.to(device)).cpu() - cross_entropy(logits, truth, reduction="none")
    inflation = design_effect(gains.numpy(), data.relations.take(rows.numpy()).groups)
    gain, error = float(gains.mean()), float(gains.std()) * math.sqrt(inflation / len(gains))
    is_used = gain > max(SMALLEST_GAIN, error * (1 if len(voters.z) >= ENOUGH_LABELS else 2))
    found = {"rows": len(voters.pool.rows), "used": is_used, "gain": gain, "gain_error": error}
    fit = fit.with_details(unlabelled=found)
    if not is_used:
        return None, fit
    shares, projection = fit_shares(votes, truth, start), voters.pool.projection
    weight, bias = panel.summed(shares[:-1]).split(len(projection.bias), dim=1)
    layer = Linear(weight=weight @ projection.weight, bias=weight @ projection.bias + bias[:, 0])
    stored = Votes(layer=layer, share=shares[-1], tabular=torch.tensor(data.tabular)).to(device)
    held_out = own.with_logits(logits.to(device))
    return stored, replace(fit, held_out_rows=rows.to(device), held_out=held_out)


def forecast(data: FitData, is_random: Tensor) -> dict[str, float] | None:
    """Return the share of NLL that `NEXT_LABELS` more labels are likely to take off.

    NLL falls about as a power of the labels. The voters, which are quick to fit, show which power:
    from half of each fold's labels to all of them, on the held-out rows that were drawn at random.
    """
    if (voters := _voters(data)) is None:
        return None
    folds, generator = _folds(data), torch.Generator().manual_seed(data.seed)
    rows = held_out_rows(folds)
    truth, scored = voters.labels[rows], is_random.cpu()[rows]

    def losses(folds: list[Fold]) -> Tensor:
        votes, start, _ = voters.cross_fitted(folds)
        logits = votes @ fit_shares(votes, truth, start)
        return cross_entropy(logits, truth, reduction="none")[scored]

    kept = torch.rand(len(voters.z), generator=generator) < 0.5
    halves = [[replace(x, train=x.train[half[x.train]]) for x in folds] for half in (kept, ~kept)]
    if scored.sum() < 2 or not all(len(x.train) for each in halves for x in each):
        return None
    whole, half = losses(folds), sum(map(losses, halves), torch.zeros(())) / len(halves)
    ratio = float(half.mean() / whole.mean())
    error = float((half - ratio * whole).std() / whole.mean()) / math.sqrt(len(whole))
    power, error = math.log2(ratio), error / ratio / math.log(2)
    # A few dozen rows say little, so what is usual counts too.
    trust = POWER_SPREAD**2 / (POWER_SPREAD**2 + error**2)
    power, reach = trust * power + (1 - trust) * USUAL_POWER, Z * math.sqrt(trust) * error
    powers = (max(each, 0) for each in (power, power - reach, power + reach))
    growth = 1 + NEXT_LABELS / len(voters.z)
    shares = dict(zip(("value", "low", "high"), (1 - growth**-x for x in powers), strict=True))
    return {"labels": NEXT_LABELS, **shares}


def _voters(data: FitData) -> Voters | None:
    known, count = data.unlabelled, len(data.targets)
    if not isinstance(known, Unlabelled) or count * data.classes > MOST_VOTES:
        return None
    if count < FEWEST_LABELS and known.names is None:
        return None
    pool, features = known.pool if count >= FEWEST_LABELS else None, known.features(data)
    if pool is None:  # a few rows span too little of what tells the names apart
        spanning = features if known.names is None else torch.cat([features.cpu(), known.names])
        pool = Pool(spanning, tabular=data.tabular, is_empty=True)
    names = None if known.names is None else pool.coordinates(known.names)
    # Names lie apart from rows, and for an image model far apart, so they get their own centre.
    names = None if names is None else normalize(names - names.mean(dim=0))
    return Voters(pool, pool.coordinates(features), data.targets.cpu(), data.classes, names)


def _folds(data: FitData) -> list[Fold]:
    return [Fold(each.train.cpu(), each.held_out.cpu()) for each in make_folds(data)]

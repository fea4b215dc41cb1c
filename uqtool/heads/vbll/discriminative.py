"""The discriminative variational Bayesian last layer (arXiv 2404.11599) on the features alone."""

from dataclasses import dataclass

from torch import Tensor

from uqtool.errors import InputError
from uqtool.heads.base import Fit, FitData, Head, Linear
from uqtool.heads.core.calibration import Calibration, fit_calibration
from uqtool.heads.core.coordinates import Coordinates, Design, candidate_scalers
from uqtool.heads.core.folds import (
    Fold,
    held_out_rows,
    is_large,
    make_folds,
    scored_rows,
    search_rows,
)
from uqtool.heads.core.footprint import check_linear_fit
from uqtool.heads.core.solvers import blocks_of
from uqtool.heads.predictions import ClassPrediction
from uqtool.heads.vbll.bound import (
    FINAL_TOLERANCE,
    FOLD_TOLERANCE,
    PRIOR_VARIANCES,
    Bound,
    Posterior,
    PriorChoice,
    choose_prior,
    fold_growth,
)

CENTRED_PRIOR_VARIANCES = (0.01, 0.1, *PRIOR_VARIANCES)


class DiscriminativeHead(Head):
    kind = "vbll-discriminative"

    coordinates: Coordinates
    prior_centre: Linear | None  # the checkpoint's own head, temperature-scaled
    posterior: Posterior
    calibration: Calibration

    def forward(self, features: Tensor) -> ClassPrediction:
        mean, variance = self.posterior(*self.coordinates(features))
        if self.prior_centre is not None:
            mean = mean + self.prior_centre(features)
        return self.calibration.predict(mean, variance)


@dataclass(frozen=True, kw_only=True)
class LinearChoice:
    folds: list[Fold]
    designs: list[Design]  # for each fold, and then for all the rows
    prior_centre: Linear | None
    prior: PriorChoice

    @property
    def design(self) -> Design:
        return self.designs[-1]

    def refit(self) -> Posterior:
        """Solve on all the rows, starting from the last fold's posterior."""
        other, design = self.designs[-2:]
        design.data.progress("refitting on all rows")
        bound = Bound(blocks_of(design, centre=self.prior_centre), design.data.classes)
        tolerance = FOLD_TOLERANCE if is_large(self.folds[0]) else FINAL_TOLERANCE
        start = self.prior.posteriors[-1]
        if other is not design:
            start = start.rotated(other.coordinates.basis.T @ design.coordinates.basis)
        return bound.solve(self.prior.prior_variance, start, tolerance)


def fit_discriminative(data: FitData) -> Fit:
    """Choose the prior by out-of-fold NLL after its own temperature, then refit on all rows.

    The bound is too loose to choose the prior, and too loose to go without the temperature.
    """
    check_linear_fit(data)
    folds = make_folds(data)
    best = choose_linear(data, folds, _prior_centres(data))
    head = DiscriminativeHead(
        coordinates=best.design.coordinates,
        prior_centre=best.prior_centre,
        posterior=best.refit(),
        calibration=best.prior.calibration,
    )
    fold_heads = []
    for fold, design, each in zip(folds, best.designs, best.prior.posteriors, strict=False):
        growth = fold_growth(data, fold)
        variance, prior_variance = each.variance / growth, each.prior_variance / growth
        posterior = each.changed(variance=variance, prior_variance=prior_variance)
        fold_heads.append(head.changed(coordinates=design.coordinates, posterior=posterior))
    return Fit(
        head=head,
        held_out_rows=held_out_rows(folds),
        held_out=best.prior.held_out,
        fold_heads=tuple(fold_heads),
        details={
            "prior_variance": best.prior.prior_variance,
            "prior_centre": "zero" if best.prior_centre is None else "checkpoint",
            "temperature": head.calibration.temperature,
        },
    )


def choose_linear(data: FitData, folds: list[Fold], centres: list[Linear | None]) -> LinearChoice:
    designs = [Design(data, Coordinates.fit(data.features, s)) for s in candidate_scalers(data)]
    families = [[*(each.for_fold(fold.train) for fold in folds), each] for each in designs]
    best = min(
        (_search(data, folds, family, centre) for family in families for centre in centres),
        key=lambda candidate: candidate.prior.nll,
    )
    if is_large(folds[0]):
        return _search(data, folds, best.designs, best.prior_centre, chosen=best.prior)
    return best


def _search(
    data: FitData,
    folds: list[Fold],
    designs: list[Design],  # for each fold, and then for all the rows
    centre: Linear | None,
    chosen: PriorChoice | None = None,  # on thinned folds, and now to be solved on whole ones
) -> LinearChoice:
    training = [fold.train if chosen else search_rows(data, fold) for fold in folds]
    bounds = [
        Bound(blocks_of(designs[i], rows, centre), data.classes) for i, rows in enumerate(training)
    ]
    counts = data.class_counts().double()
    if centre is not None:
        counts[counts == 0] = counts[counts > 0].log().mean().exp()  # neither rare nor common

    def held_out_logits(index: int, posterior: Posterior) -> tuple[Tensor, Tensor]:
        rows = folds[index].held_out
        mean, variance = posterior(*designs[index].project(rows))
        return mean if centre is None else mean + centre(data.features[rows]), variance

    grid = PRIOR_VARIANCES if centre is None else CENTRED_PRIOR_VARIANCES
    variances = [chosen.prior_variance] if chosen else grid
    prior = choose_prior(data, folds, bounds, held_out_logits, variances, counts, chosen)
    return LinearChoice(folds=folds, designs=designs, prior_centre=centre, prior=prior)


def _prior_centres(data: FitData) -> list[Linear | None]:
    wanted, own = data.settings.prior_centre, data.own_head
    if own is None and wanted == "checkpoint":
        raise InputError(
            "--prior-centre checkpoint needs a model whose own head has the data's labels. "
            "Match them with --label-map, or leave the option out."
        )
    if own is None or wanted == "zero":
        return [None]
    rows = scored_rows(data)
    scale = fit_calibration(own(data.features[rows]), data.targets[rows]).inverse_temperature
    centre = Linear(weight=own.weight * scale.float(), bias=own.bias * scale.float())
    # The folds cannot see what a zero-centred prior would cost a class that has no rows.
    if wanted == "checkpoint" or bool((data.class_counts() == 0).any()):
        return [centre]
    return [None, centre]

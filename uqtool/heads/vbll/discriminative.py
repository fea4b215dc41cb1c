"""The discriminative variational Bayesian last layer (arXiv 2404.11599) on the features alone."""

from collections.abc import Iterator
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
    design: Design
    fold_designs: list[Design]
    prior_centre: Linear | None
    prior: PriorChoice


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
        posterior=refit_linear(data, folds, best),
        calibration=best.prior.calibration,
    )
    return Fit(
        head=head,
        held_out_rows=held_out_rows(folds),
        held_out=best.prior.held_out,
        fold_heads=tuple(_fold_heads(data, folds, best)),
        details={
            "prior_variance": best.prior.prior_variance,
            "prior_centre": "zero" if best.prior_centre is None else "checkpoint",
            "temperature": 1 / float(head.calibration.inverse_temperature),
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
        family = [*best.fold_designs, best.design]
        return _search(data, folds, family, best.prior_centre, chosen=best.prior)
    return best


def refit_linear(data: FitData, folds: list[Fold], choice: LinearChoice) -> Posterior:
    data.progress("refitting on all rows")
    bound = Bound(blocks_of(choice.design, centre=choice.prior_centre), data.classes)
    tolerance = FOLD_TOLERANCE if is_large(folds[0]) else FINAL_TOLERANCE
    start, other = choice.prior.posteriors[-1], choice.fold_designs[-1]
    if other is not choice.design:
        start = start.rotated(other.coordinates.basis.T @ choice.design.coordinates.basis)
    return bound.solve(choice.prior.prior_variance, start, tolerance)


def _fold_heads(data: FitData, folds: list[Fold], choice: LinearChoice) -> Iterator[Head]:
    for fold, design, each in zip(folds, choice.fold_designs, choice.prior.posteriors, strict=True):
        growth = fold_growth(data, fold)
        yield DiscriminativeHead(
            coordinates=design.coordinates,
            prior_centre=choice.prior_centre,
            posterior=Posterior(
                mean=each.mean,
                variance=each.variance / growth,
                prior_variance=each.prior_variance / growth,
            ),
            calibration=choice.prior.calibration,
        )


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
    return LinearChoice(
        design=designs[-1], fold_designs=designs[:-1], prior_centre=centre, prior=prior
    )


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

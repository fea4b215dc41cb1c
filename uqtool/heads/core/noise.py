"""The last step of a regression head: Gaussian or Student-t noise, sized on held-out rows."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from uqtool.heads.base import Fit, FitData, Fitter, Frozen, Head
from uqtool.heads.core.coordinates import Standardiser, input_standardiser
from uqtool.heads.core.folds import (
    SMALLEST_GAIN,
    held_out_rows,
    make_folds,
    simplest_best,
    training_masks,
)
from uqtool.heads.predictions import (
    GaussianPrediction,
    NumberPrediction,
    StudentPrediction,
    concatenate,
    student_nll,
)

# Nearer to 2 the likelihood gains little, and `std` grows to several times the typical error.
DOFS = (2.5, 3.0, 3.5, 4.0, 5.0, 6.0, 8.0, 11.0, 16.0, 25.0, 50.0, 100.0)
SCALE_STEPS = 30
MOST_NUMBERS_UNASKED = 30_000_000  # rows × width × targets, past which Student-t takes minutes
MOST_TIED = 0.5  # the share of rows
NOTABLE_BIAS, TAIL = 0.25, 4.0  # in median errors
CLEAR = 3.0  # standard errors

TOO_LARGE = (
    "The errors have heavy tails, but the noise is Gaussian because the data are large. "
    "--noise student-t would suit them better, and take much longer."
)
ONE_SIDED = (
    "The largest errors lie on one side. They are taken for real, so that `mean` estimates the "
    "mean. If they are wrong labels, pass --noise student-t, which predicts the typical value."
)


class Noise(Frozen):
    """Turns a model's mean and squared scales into a predictive distribution."""

    stretch: Tensor  # (targets,), multiplies both squared scales
    dof: Tensor | None  # (targets,); absent for Gaussian noise

    @classmethod
    def fit(cls, held_out: NumberPrediction, targets: Tensor, *, student: bool) -> "Noise":
        """Maximise the likelihood of held-out rows, given the model's own Gaussian predictions."""
        squares = ((targets - held_out.mean) / held_out.std).square().clamp_min(1e-8)
        if not student:
            return cls(stretch=squares.mean(dim=0), dof=None)
        dofs = squares.new_tensor(DOFS)[:, None, None]
        stretch = squares.median(dim=0).values.expand(len(DOFS), 1, -1)
        for _ in range(SCALE_STEPS):
            weights = 1 / (dofs + squares / stretch)
            stretch = (weights * squares).sum(dim=1, keepdim=True) / weights.sum(1, keepdim=True)
        best = (student_nll(squares / stretch, dofs) + stretch.log() / 2).mean(dim=1).argmin(dim=0)
        return cls(stretch=stretch[:, 0].gather(0, best[None])[0], dof=dofs.flatten()[best])

    def forward(self, raw: NumberPrediction) -> NumberPrediction:
        factor = self.stretch if self.dof is None else self.stretch / (1 - 2 / self.dof)
        found = raw.rescaled(raw.mean, factor)
        if self.dof is None:
            return found
        return StudentPrediction(**vars(found), dof=self.dof.expand_as(raw.mean))

    def details(self) -> dict[str, object]:
        if self.dof is None:
            return {"noise": "gaussian"}
        return {"noise": "student-t", "noise_dof": self.dof.tolist()}


def in_units(standardised: GaussianPrediction, targets: Standardiser) -> GaussianPrediction:
    mean = standardised.mean * targets.deviation + targets.mean
    return standardised.rescaled(mean, targets.deviation.square())


class StandardisedRows:
    """A regression's rows in standard units, to be fitted once without each fold and once whole."""

    def __init__(self, data: FitData) -> None:
        self.data, self.folds = data, make_folds(data)
        self.columns, self.targets = input_standardiser(data), Standardiser.fit(data.targets)
        self.x, self.y = self.columns(data.features), self.targets(data.targets)
        self.masks = training_masks(self.folds, len(self.x))

    def fit_with_noise(
        self, by_fold: list[GaussianPrediction], head: Callable[..., Head], *, student: bool
    ) -> Fit:
        """Size the noise on the folds' held-out rows. `head` takes it and both standardisers."""
        raw, rows = in_units(concatenate(by_fold), self.targets), held_out_rows(self.folds)
        noise = Noise.fit(raw, self.data.targets[rows], student=student)
        fitted = head(columns=self.columns, targets=self.targets, noise=noise)
        return Fit(head=fitted, held_out_rows=rows, held_out=noise(raw), details=noise.details())


def choose_noise(data: FitData, fit: Callable[[bool], Fit]) -> Fit:  # fit(student)
    """Fit Gaussian noise, then Student-t if held-out errors call for it, and keep the better."""
    if data.settings.noise != "auto":
        return fit(data.settings.noise == "student-t")
    gaussian = fit(False)
    if has_ties(data) or not _has_heavy_tails(data, gaussian):
        return gaussian
    if data.features.numel() * data.targets.shape[1] > MOST_NUMBERS_UNASKED:
        return _warned(gaussian, TOO_LARGE)
    return simplest_best(data, [gaussian, fit(True)])


def estimating_the_mean(data: FitData, fitter: Fitter) -> Fit:
    """Student-t finds the typical value, which is the mean only if its two tails balance.

    Only the best fit is judged, as a poor one's errors are lopsided for reasons of its own.
    """
    fit = fitter(data)
    if not isinstance(fit.held_out, StudentPrediction):
        return fit
    if data.settings.noise == "auto" and _is_one_sided(data, fit):
        return _warned(fitter(data.with_settings(noise="gaussian")), ONE_SIDED)
    return _saying_bias(data, fit)


def _warned(fit: Fit, warning: str) -> Fit:
    return replace(fit, warnings=(*fit.warnings, warning))


def has_ties(data: FitData) -> bool:
    """Student-t would shrink onto a value that many rows share, and call the rest outliers."""
    shared = (data.targets == data.targets.mode(dim=0).values).double().mean(dim=0)
    return bool((shared > MOST_TIED).any())


def _errors(data: FitData, fit: Fit) -> Tensor:  # (held-out rows, targets)
    assert isinstance(fit.held_out, NumberPrediction)
    return data.targets[fit.held_out_rows] - fit.held_out.mean


def _is_biased(errors: Tensor) -> Tensor:  # (targets,), boolean
    return errors.mean(dim=0).abs() > NOTABLE_BIAS * errors.abs().median(dim=0).values


def _is_one_sided(data: FitData, student: Fit) -> bool:
    """Count the tails' rows, as a few huge errors leave the mean's own test no power."""
    groups = data.groups()[student.held_out_rows]  # related rows err together, and count once
    errors = _errors(data, student)[np.unique(groups.cpu().numpy(), return_index=True)[1]]
    in_tail = errors.abs() > TAIL * errors.abs().median(dim=0).values
    by_count = (errors.sign() * in_tail).sum(dim=0).abs() > CLEAR * in_tail.sum(dim=0).sqrt()
    by_mean = errors.sum(dim=0).abs() > CLEAR * errors.norm(dim=0)
    return bool((_is_biased(errors) & (by_count | by_mean)).any())


def _saying_bias(data: FitData, student: Fit) -> Fit:
    errors = _errors(data, student)
    if not (is_biased := _is_biased(errors)).any():
        return student
    gap = float(errors.mean(dim=0)[is_biased][0])
    return _warned(
        student,
        "The noise is Student-t, so `mean` is the typical value and gives outlying targets little "
        f"weight: held-out targets average {abs(gap):.3g} {'more' if gap > 0 else 'less'}. If "
        "those are real, pass --noise gaussian.",
    )


def _has_heavy_tails(data: FitData, fit: Fit) -> bool:
    """Say whether a Gaussian fit's held-out errors make a Student-t fit worth trying."""
    held_out, targets = fit.held_out, data.targets[fit.held_out_rows]
    assert isinstance(held_out, NumberPrediction)
    gaussian, student = (
        Noise.fit(held_out, targets, student=student)(held_out).nll(targets)
        for student in (False, True)
    )
    return bool(torch.mean(gaussian - student) > SMALLEST_GAIN)

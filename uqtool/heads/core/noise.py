"""The last step of a regression head: Gaussian or Student-t noise, sized on held-out rows."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from uqtool.heads.base import Fit, FitData
from uqtool.heads.core.coordinates import Standardiser
from uqtool.heads.core.selection import SMALLEST_GAIN, simplest_best
from uqtool.heads.frozen import Frozen
from uqtool.heads.predictions import (
    GaussianPrediction,
    NumberPrediction,
    StudentPrediction,
    student_nll,
)

# Nearer to 2 the likelihood gains little, and `std` grows to several times the typical error.
DOFS = (2.5, 3.0, 3.5, 4.0, 5.0, 6.0, 8.0, 11.0, 16.0, 25.0, 50.0, 100.0)
SCALE_STEPS = 30
MOST_NUMBERS_UNASKED = 30_000_000  # rows × width × targets, past which Student-t takes minutes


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
        aleatoric = raw.aleatoric * factor
        epistemic = None if raw.epistemic is None else raw.epistemic * factor
        if self.dof is None:
            return GaussianPrediction(mean=raw.mean, aleatoric=aleatoric, epistemic=epistemic)
        return StudentPrediction(
            mean=raw.mean,
            aleatoric=aleatoric,
            epistemic=epistemic,
            dof=self.dof.expand_as(raw.mean),
        )

    def details(self) -> dict[str, object]:
        if self.dof is None:
            return {"noise": "gaussian"}
        return {"noise": "student-t", "noise_dof": self.dof.tolist()}


def in_units(standardised: GaussianPrediction, targets: Standardiser) -> GaussianPrediction:
    variance, epistemic = targets.deviation.square(), standardised.epistemic
    return GaussianPrediction(
        mean=standardised.mean * targets.deviation + targets.mean,
        aleatoric=standardised.aleatoric * variance,
        epistemic=None if epistemic is None else epistemic * variance,
    )


def choose_noise(data: FitData, fit: Callable[[bool], Fit]) -> Fit:  # fit(student)
    """Fit Gaussian noise, then Student-t if held-out errors call for it, and keep the better."""
    if data.settings.noise != "auto":
        return fit(data.settings.noise == "student-t")
    gaussian = fit(False)
    if not _has_heavy_tails(data, gaussian):
        return gaussian
    if data.features.numel() * data.targets.shape[1] > MOST_NUMBERS_UNASKED:
        advice = (
            "The errors have heavy tails, but the noise is Gaussian because the data are large. "
            "--noise student-t would suit them better, and take much longer."
        )
        return replace(gaussian, warnings=(*gaussian.warnings, advice))
    return simplest_best(data, [gaussian, fit(True)])


def _has_heavy_tails(data: FitData, fit: Fit) -> bool:
    """Say whether a Gaussian fit's held-out errors make a Student-t fit worth trying."""
    held_out, targets = fit.held_out, data.targets[fit.held_out_rows]
    assert isinstance(held_out, NumberPrediction)
    gaussian, student = (
        Noise.fit(held_out, targets, student=student)(held_out).nll(targets)
        for student in (False, True)
    )
    return bool(torch.mean(gaussian - student) > SMALLEST_GAIN)

"""The two plain alternatives that every report shows: `original` and `temperature`."""

import torch
from torch import Tensor

from uqtool.heads.base import Fit, FitData, Head, Linear
from uqtool.heads.core.calibration import fit_calibration
from uqtool.heads.core.chunks import chunks
from uqtool.heads.predictions import ClassPrediction, GaussianPrediction
from uqtool.heads.probe import PointEstimate, point_estimate


class SoftmaxHead(Head):
    kind = "softmax"

    layer: Linear
    inverse_temperature: Tensor

    def forward(self, features: Tensor) -> ClassPrediction:
        return ClassPrediction.from_logits(self.layer(features).double() * self.inverse_temperature)


class ConstantNoiseHead(Head):
    kind = "constant-noise"

    layer: Linear
    noise_variance: Tensor  # (targets,)

    def forward(self, features: Tensor) -> GaussianPrediction:
        mean = self.layer(features).double()
        return GaussianPrediction(mean=mean, aleatoric=self.noise_variance.expand_as(mean))


def unscaled(layer: Linear) -> SoftmaxHead:
    return SoftmaxHead(
        layer=layer, inverse_temperature=layer.bias.new_ones((), dtype=torch.float64)
    )


def fit_baselines(data: FitData, point: PointEstimate | None = None) -> tuple[Head, Fit]:
    """Return the point estimate as it is, and rescaled on held-out rows."""
    point = point or point_estimate(data)
    if data.classifies:
        return unscaled(point.layer), _scale_logits(data, point)
    fitted = torch.cat([point.layer(part) for part in chunks(data.features)])
    noise = _mean_square(data.targets - fitted, data.targets)
    return ConstantNoiseHead(layer=point.layer, noise_variance=noise), _scale_noise(data, point)


def fit_temperature(data: FitData) -> Fit:
    return fit_baselines(data)[1]


def _scale_logits(data: FitData, point: PointEstimate) -> Fit:
    labels = data.targets[point.held_out_rows]
    scale = fit_calibration(point.held_out, labels).inverse_temperature
    if bool((point.held_out.argmax(dim=1) == labels).all()):
        scale = scale.clamp_min(1)  # rows with no mistakes are no reason to soften
    return Fit(
        head=SoftmaxHead(layer=point.layer, inverse_temperature=scale),
        held_out_rows=point.held_out_rows,
        held_out=ClassPrediction.from_logits(point.held_out.double() * scale),
        details={"temperature": 1 / float(scale)},
    )


def _scale_noise(data: FitData, point: PointEstimate) -> Fit:
    mean = point.held_out.double()
    noise = _mean_square(data.targets[point.held_out_rows] - mean, data.targets)
    return Fit(
        head=ConstantNoiseHead(layer=point.layer, noise_variance=noise),
        held_out_rows=point.held_out_rows,
        held_out=GaussianPrediction(mean=mean, aleatoric=noise.expand_as(mean)),
        details={"noise_std": noise.sqrt().tolist()},
    )


def _mean_square(residuals: Tensor, targets: Tensor) -> Tensor:
    # The floor keeps the density of an exact fit finite.
    return residuals.square().mean(dim=0).clamp_min(1e-12 * targets.var(dim=0))

"""The discriminative VBLL head under a hidden layer, random or variational (arXiv 2404.11599)."""

import math

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad
from torch.special import ndtr

from uqtool.heads.base import Fit, FitData, Frozen, Head
from uqtool.heads.core.calibration import Calibration
from uqtool.heads.core.coordinates import Block, Coordinates, Scaler, candidate_scalers
from uqtool.heads.core.folds import held_out_rows, make_folds, training_masks
from uqtool.heads.core.footprint import check_linear_fit, require_memory
from uqtool.heads.core.solvers import Draws, descend, shared_product, step_limit
from uqtool.heads.predictions import ClassPrediction
from uqtool.heads.vbll.bound import FINAL_TOLERANCE, PRIOR_VARIANCES, Bound, Posterior, choose_prior
from uqtool.heads.vbll.hidden.layers import Warp, gaussian_kl, kl_weight
from uqtool.heads.vbll.hidden.random import RandomTrainer

UNITS = 64
STEPS = 150
BATCH_ROWS = 512
INPUT_PRIOR_DEVIATION = 2.0  # of a unit's input, since rows are about 1 long
TRAINING_PRIOR_VARIANCE = 30.0  # the last layer's, while the hidden one trains
RATE = 0.1


class MomentLayer(Frozen):
    """The mean and variance of φ = [g·x, relu([x, 1]·W)] under a factorised Gaussian over W."""

    warp: Warp | None = None  # for tables
    mean: Tensor  # (width + 1, units)
    variance: Tensor  # (width + 1, units); zero for a random layer
    skip: Tensor  # g

    def __post_init__(self) -> None:
        self._is_random = not self.variance.any()

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the mean, (rows, width + units), and the units' variance unless they have none."""
        x = x if self.warp is None else self.warp(x)
        inputs = pad(x, (0, 1), value=1.0)
        if self._is_random:
            return torch.cat([self.skip * x, (inputs @ self.mean).relu_()], dim=1), None
        mean, variance = relu_moments(inputs @ self.mean, inputs.square() @ self.variance)
        return torch.cat([self.skip * x, mean], dim=1), variance


def relu_moments(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and variance of relu(a) for Gaussian a."""
    deviation = variance.clamp_min(1e-12).sqrt()
    ratio = (mean / deviation).clamp(-6, 6)
    above, density = ndtr(ratio), (-ratio.square() / 2).exp() / math.sqrt(2 * math.pi)
    first = ratio * above + density
    second = (1 + ratio.square()) * above + ratio * density
    return mean * above + deviation * density, variance * (second - first.square()).clamp_min(0)


class LayeredClassifierHead(Head):
    kind = "vbll-discriminative-layered"

    scaler: Scaler
    layer: MomentLayer
    coordinates: Coordinates
    posterior: Posterior
    calibration: Calibration

    def forward(self, features: Tensor) -> ClassPrediction:
        logits = _logits(self.scaler(features), self.layer, self.coordinates, self.posterior)
        return self.calibration.predict(*logits)


def _logits(
    x: Tensor, layer: MomentLayer, coordinates: Coordinates, posterior: Posterior
) -> tuple[Tensor, Tensor]:
    """Return the logits' means, and their variances from the weights of both layers."""
    hidden, hidden_variance = layer(x)
    mean, variance = posterior(*coordinates(hidden))
    if hidden_variance is None:
        return mean, variance
    unit_basis = coordinates.basis[x.shape[1] :] / coordinates.scaler.scale
    return mean, variance + hidden_variance @ (unit_basis @ posterior.mean[:, :-1].T).square()


def fit_layered_classifier(data: FitData, hidden: str) -> Fit:
    """Train a layer in every fold, then choose the last layer's prior as the linear head does."""
    check_linear_fit(data)
    folds, (rows, width) = make_folds(data), data.features.shape
    columns = width + (data.settings.hidden_units or RandomTrainer.default_units)
    needed = 8 * rows * (columns * (len(folds) + 4) + 3 * data.classes)
    require_memory(data, f"A {hidden} layer", needed, "Use --hidden none, or --max-rows.")
    masks = training_masks(folds, len(data.targets))
    scaler = candidate_scalers(data)[0]
    x = scaler(data.features)
    layers = (_random_layers if hidden == "random" else _variational_layers)(data, x, masks)

    all_coordinates, bounds = [], []
    for layer, mask in zip(layers, masks, strict=True):
        features = layer(x[mask])[0]
        centring = Scaler.fit(features, tabular=False, unit_length=False)
        all_coordinates.append(Coordinates.fit(features, centring))
        z, _ = all_coordinates[-1](features)
        bounds.append(Bound([Block(z, data.targets[mask])], data.classes))

    def held_out_logits(index: int, posterior: Posterior) -> tuple[Tensor, Tensor]:
        return _logits(x[folds[index].held_out], layers[index], all_coordinates[index], posterior)

    counts = data.class_counts()
    prior = choose_prior(data, folds, bounds[:-1], held_out_logits, PRIOR_VARIANCES, counts)
    data.progress("refitting on all rows")
    head = LayeredClassifierHead(
        scaler=scaler,
        layer=layers[-1],
        coordinates=all_coordinates[-1],
        posterior=bounds[-1].solve(prior.prior_variance, None, FINAL_TOLERANCE),
        calibration=prior.calibration,
    )
    return Fit(
        head=head,
        held_out_rows=held_out_rows(folds),
        held_out=prior.held_out,
        details={
            "prior_variance": prior.prior_variance,
            "temperature": head.calibration.temperature,
        },
    )


def _random_layers(data: FitData, x: Tensor, masks: Tensor) -> list[MomentLayer]:
    """Learn the input scales by regression on the one-hot labels, whose evidence is exact."""
    targets = one_hot(data.targets, data.classes)[:, data.class_counts() > 0].double()
    gain = math.sqrt(x.shape[1])  # the trainer expects columns of unit variance
    layers = []
    for trained in RandomTrainer(data, gain * x.double(), targets, masks).train(student=False):
        layer = trained.layer
        assert layer is not None
        weight = layer.weight[0].float() * math.sqrt(2 / layer.weight.shape[-1])
        warp, skip = layer.warp, layer.skip.float()
        if warp is None:
            weight[:-1] *= gain
            skip = gain * skip
        else:
            warp = Warp(knots=warp.knots / gain, slopes=warp.slopes * gain, centre=warp.centre)
        variance = torch.zeros_like(weight)
        layers.append(MomentLayer(warp=warp, mean=weight, variance=variance, skip=skip))
    return layers


def _variational_layers(data: FitData, x: Tensor, masks: Tensor) -> list[MomentLayer]:
    """Maximise the collapsed bound: the hidden layer is sampled and the last one never is."""
    draws, fits, width = Draws(data.seed, x.device), len(masks), x.shape[1]
    units, steps = data.settings.hidden_units or UNITS, step_limit(data, STEPS)
    inputs, gain = pad(x, (0, 1), value=0.5), INPUT_PRIOR_DEVIATION / math.sqrt(units)
    # All four are in units of their priors.
    mean = (draws.normal(width + 1, units) * min(1, math.sqrt(8 / width))).repeat(fits, 1, 1)
    log_deviation = torch.full_like(mean, -1.0)
    last_mean = x.new_zeros(fits, width + 1 + units, data.classes)
    last_log_deviation = torch.full_like(last_mean, -1.0)

    def loss(step: int) -> Tensor:
        rows = draws.rows(len(x), BATCH_ROWS)
        batch, squares = inputs[rows], inputs[rows].square()
        spread = shared_product(squares, (2 * log_deviation).exp()).sqrt()
        hidden = (
            gain * (shared_product(batch, mean) + spread * draws.normal(len(batch), units)).relu()
        )
        weights = last_mean * math.sqrt(TRAINING_PRIOR_VARIANCE)
        variances = (2 * last_log_deviation).exp() * TRAINING_PRIOR_VARIANCE
        logits = shared_product(batch, weights[:, units:]) + hidden @ weights[:, :units]
        variance = (
            shared_product(squares, variances[:, units:]) + hidden.square() @ variances[:, :units]
        )
        labels = data.targets[rows].expand(fits, -1)[..., None]
        misfit = (logits + variance / 2).logsumexp(dim=2) - logits.gather(2, labels)[..., 0]
        return (
            (misfit * masks[:, rows]).sum() * len(x) / len(batch)
            + gaussian_kl(last_mean, last_log_deviation).sum()
            + kl_weight(step, steps) * gaussian_kl(mean, log_deviation).sum()
        )

    parameters = [mean, log_deviation, last_mean, last_log_deviation]
    descend(loss, [(parameters, RATE)], steps, "variational layer", data.progress)
    scales = gain * pad(x.new_ones(width, 1), (0, 0, 0, 1), value=0.5)
    return [
        MomentLayer(mean=scales * m, variance=(scales * d.exp()).square(), skip=x.new_ones(()))
        for m, d in zip(mean, log_deviation, strict=True)
    ]

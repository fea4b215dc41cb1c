"""Variational classification (arXiv 2305.10406) on frozen features.

A trained projection t of the features meets a Gaussian prior for each class, and Bayes' rule is
the output layer. Discriminators estimate each class's KL from its prior, which training lowers.
"""

import torch
from torch import Tensor

from uqtool.heads.base import Fit, FitData, Head, LatentSpace, Layers
from uqtool.heads.core.calibration import Calibration, fit_calibration
from uqtool.heads.core.coordinates import Scaler
from uqtool.heads.core.descent import descent, step_limit
from uqtool.heads.core.folds import Fold, held_out_rows, make_folds, training_masks
from uqtool.heads.core.memory import check_linear_fit, require_memory
from uqtool.heads.predictions import ClassPrediction
from uqtool.heads.vbll.generative import ClassStatistics, choose_shrinkage
from uqtool.heads.vc.latents import ClassPriors, Encoder
from uqtool.heads.vc.training import BATCH_ROWS, Trainer, latent_width

STEPS = 100
CHECK_EVERY = 20  # steps


class VcHead(Head):
    kind = "vc"

    scaler: Scaler
    encoder: Encoder
    priors: ClassPriors
    log_frequencies: Tensor  # (classes,)
    calibration: Calibration

    def forward(self, features: Tensor) -> ClassPrediction:
        densities = self.priors(self.encoder(self.scaler(features)))
        return _predict(densities, self.priors.offsets, self.log_frequencies, self.calibration)

    def latent_space(self, features: Tensor, layers: Layers | None = None) -> LatentSpace:
        """Project on the plane in which the priors' means spread most."""
        means = self.priors.means
        plane = torch.linalg.eigh(means.T.cov()).eigenvectors[:, [-1, -2]]
        return LatentSpace(
            points=self.encoder(self.scaler(features)) @ plane,
            centres=means @ plane,
            covariances=plane.T @ (self.priors.log_variances.exp()[..., None] * plane),
        )


def _predict(
    densities: Tensor, offsets: Tensor, log_frequencies: Tensor, calibration: Calibration
) -> ClassPrediction:
    return ClassPrediction(
        log_probs=calibration(densities + offsets).log_softmax(dim=1),
        ood_score=-(densities + log_frequencies).logsumexp(dim=1),
    )


def fit_vc(data: FitData) -> Fit:
    """Train from the generative head, and keep the step at which the held-out NLL is lowest."""
    check_linear_fit(data)
    folds, (rows, width) = make_folds(data), data.features.shape
    latent_numbers = 40 * (BATCH_ROWS + data.classes + width) * latent_width(data)
    needed = 4 * (len(folds) + 2) * ((rows + 4 * width) * width + latent_numbers)
    require_memory(data, "A vc head", needed, "Use --head vbll, or --max-rows.")
    generative = choose_shrinkage(data, folds)
    x = generative.scaler(data.features)
    statistics = [*generative.statistics, ClassStatistics(x, data.targets, data.classes)]
    starts = [each.posterior(generative.shrinkage) for each in statistics]
    trainer = Trainer(data, x, training_masks(folds, rows), starts, generative.calibration)

    steps = step_limit(data, STEPS)
    stops = (
        _stop(trainer, folds, generative.scaler, step)
        for step in descent(trainer.loss, trainer.rates(), steps, "vc head", data.progress)
        if step % CHECK_EVERY == 0 or step == steps
    )
    return min(stops, key=lambda stop: stop[0])[1]


def _stop(trainer: Trainer, folds: list[Fold], scaler: Scaler, step: int) -> tuple[float, Fit]:
    """Return the held-out NLL and the fit, if training ended at this step."""
    data, rows = trainer.data, held_out_rows(folds)
    *models, (encoder, priors) = trainer.snapshot()
    densities, offsets = [], []
    for fold, (fold_encoder, fold_priors) in zip(folds, models, strict=True):
        densities.append(fold_priors(fold_encoder(trainer.x[fold.held_out])))
        offsets.append(fold_priors.offsets.expand_as(densities[-1]))
    density, offset = torch.cat(densities), torch.cat(offsets)
    labels, counts = data.targets[rows], data.class_counts()
    calibration = fit_calibration(density + offset, labels, counts)
    log_frequencies = (counts.double() + 0.5).log().log_softmax(dim=0)
    head = VcHead(
        scaler=scaler,
        encoder=encoder,
        priors=priors,
        log_frequencies=log_frequencies,
        calibration=calibration,
    )
    own = calibration.own_count(labels, counts)
    held_out = _predict(density, offset - own, log_frequencies, calibration)
    details = {
        "objective": data.settings.vc_objective,
        "latent_width": latent_width(data),
        "steps": step,
        "temperature": 1 / float(calibration.inverse_temperature),
    }
    fit = Fit(head=head, held_out_rows=rows, held_out=held_out, details=details)
    return calibration.nll(density + offset, labels), fit

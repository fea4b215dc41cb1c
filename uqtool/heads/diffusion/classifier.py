"""Classification under the implicit prior, with weights from the diffusion sampler.

Reconstructed from the description in arXiv 2408.03746, without its code or equations.
The likelihood is the exact softmax. The prior's scale and the start are the VBLL head's.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from uqtool.heads.base import Fit, FitData, Frozen, Head
from uqtool.heads.core.calibration import Calibration, fit_calibration
from uqtool.heads.core.coordinates import Coordinates
from uqtool.heads.core.folds import held_out_rows, make_folds, training_masks
from uqtool.heads.core.footprint import TooLargeError, check_linear_fit, require_memory
from uqtool.heads.core.solvers import Draws, descend, step_limit
from uqtool.heads.diffusion.sampler import PriorNetwork, Sampler
from uqtool.heads.predictions import ClassPrediction, softening
from uqtool.heads.vbll.bound import Posterior, fold_growth
from uqtool.heads.vbll.discriminative import choose_linear

STEPS = 100
BATCH_ROWS = 1_024
MOST_PATHS = 8
NUMBERS_IN_A_STEP = 40_000  # weights × paths; a head with more weights takes one mirrored pair
SAMPLES = 256
STORED_NUMBERS = 4_000_000
FEWEST_SAMPLES = 16
GUIDE_RATE = 0.02
PRIOR_RATE = 0.05
SCORE_RATE = 0.02


class LogitSamples(Frozen):
    weights: Tensor  # (rank + 1, classes, samples)
    prior_variance: Tensor

    def forward(self, z: Tensor, unseen: Tensor) -> tuple[Tensor, Tensor]:  # (rows, classes) each
        """Return the logits' means and variances. Unseen directions keep the prior's variance."""
        logits = (z @ self.weights.flatten(1)).unflatten(1, self.weights.shape[1:])
        mean = logits.mean(dim=2)
        variance = (logits - mean[..., None]).square().mean(dim=2)
        return mean, variance + self.prior_variance * unseen[:, None]


class DiffusionClassifierHead(Head):
    kind = "diffusion-classifier"

    coordinates: Coordinates
    samples: LogitSamples
    calibration: Calibration

    def forward(self, features: Tensor) -> ClassPrediction:
        return self.calibration.predict(*self.samples(*self.coordinates(features)))


def fit_diffusion_classifier(data: FitData) -> Fit:
    count, folds = _sample_count(data), make_folds(data)
    linear = choose_linear(data, folds, [None])
    posteriors = [*linear.prior.posteriors, linear.refit()]
    columns = max(each.mean.shape[1] for each in posteriors)
    posteriors = [_widened(each, columns) for each in posteriors]

    def project(fit: int, rows: Tensor) -> tuple[Tensor, Tensor]:
        z, unseen = linear.designs[fit].project(rows)
        return pad(z, (columns - z.shape[1], 0)), unseen

    scales = torch.stack([each.prior_variance for each in posteriors]).sqrt()[:, None, None, None]
    draws, masks = Draws(data.seed, scales.device), training_masks(folds, len(data.targets))
    sampler = Sampler(
        torch.stack([each.mean for each in posteriors])[:, None] / scales,
        torch.stack([each.variance for each in posteriors]).sqrt()[:, None] / scales,
        data.settings.diffusion_steps,
        draws,
    )
    learned = data.settings.weight_prior == "learned"
    prior_network = PriorNetwork(len(masks), scales.device, learned=learned)
    paths = min(MOST_PATHS, 2 * max(1, NUMBERS_IN_A_STEP // (2 * posteriors[0].mean.numel())))
    all_rows = data.all_rows()

    def loss(step: int) -> Tensor:
        rows = all_rows[draws.rows(len(all_rows), BATCH_ROWS)]
        latents, kl = sampler.sample(paths)
        if all(each is linear.design for each in linear.designs):
            z = linear.design.project(rows)[0]
        else:
            z = torch.stack([project(fit, rows)[0] for fit in range(len(masks))])[:, None]
        logits = scales * prior_network(latents[:, 0]) @ z.mT
        labels = data.targets[rows].expand(len(masks), paths, 1, -1)
        nll = -logits.log_softmax(dim=2).gather(2, labels).mean(dim=(1, 2))  # (fits, rows)
        return (nll * masks[:, rows]).sum() * len(all_rows) / len(rows) + sampler.average(kl).sum()

    rates = [
        (sampler.guide_parameters, GUIDE_RATE),
        (prior_network.parameters, PRIOR_RATE),
        (sampler.score.parameters, SCORE_RATE),
    ]
    descend(loss, rates, step_limit(data, STEPS), "diffusion head", data.progress)
    *fold_samples, samples = (
        LogitSamples(
            weights=each.permute(2, 1, 0).contiguous(), prior_variance=start.prior_variance
        )
        for each, start in zip(scales * prior_network(sampler.draw(count)), posteriors, strict=True)
    )

    samples.weights = samples.weights[-linear.design.z.shape[1] :]
    means, taus = [], []
    for fit, (fold, each) in enumerate(zip(folds, fold_samples, strict=True)):
        for rows in fold.held_out.split(BATCH_ROWS):
            mean, variance = each(*project(fit, rows))
            means.append(mean)
            taus.append(softening(variance / fold_growth(data, fold)))
    rows, tau = held_out_rows(folds), torch.cat(taus)
    logits = torch.cat(means) / tau[:, None]
    calibration = fit_calibration(logits, data.targets[rows], data.class_counts())
    return Fit(
        head=DiffusionClassifierHead(
            coordinates=linear.design.coordinates, samples=samples, calibration=calibration
        ),
        held_out_rows=rows,
        held_out=ClassPrediction.split(calibration(logits), tau),
        details={
            "weight_prior": "learned" if learned else "gaussian",
            "weight_samples": count,
            "prior_variance": linear.prior.prior_variance,
            "temperature": calibration.temperature,
        },
    )


def _widened(posterior: Posterior, columns: int) -> Posterior:
    """Add weights that no row reads, so that folds of different ranks can train in step."""
    added, prior = (columns - posterior.mean.shape[1], 0), posterior.prior_variance
    variance = pad(posterior.variance, added, value=float(prior))
    return Posterior(mean=pad(posterior.mean, added), variance=variance, prior_variance=prior)


def _sample_count(data: FitData) -> int:
    """Return how many samples to store, or refuse a head too large to store enough of them."""
    check_linear_fit(data)
    weights = data.classes * min(data.features.shape)
    count = data.settings.weight_samples or min(SAMPLES, STORED_NUMBERS // weights // 2 * 2)
    if count < FEWEST_SAMPLES and not data.settings.weight_samples:
        raise TooLargeError(
            f"A diffusion head stores whole samples of its weights, which suits up to "
            f"{STORED_NUMBERS // FEWEST_SAMPLES:,} of them, and this one has {weights:,}. "
            "Use --head vbll, or insist with --weight-samples."
        )
    copies = 6 * (8 * count + 16 * data.settings.diffusion_steps)  # for five folds and the refit
    require_memory(data, "A diffusion head", 4 * copies * weights, "Lower --weight-samples.")
    return count

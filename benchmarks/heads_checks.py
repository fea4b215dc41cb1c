"""Each method on a toy problem whose answer is known. The tests hold these figures to limits.

python -m benchmarks.heads_checks [--seeds N]
"""

import argparse
import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.distributions import MultivariateNormal, Normal, kl_divergence
from torch.nn.functional import pad

from uqtool.heads.base import FitData
from uqtool.heads.core.solvers import Draws, descend
from uqtool.heads.diffusion.regression import Regressions, Start, fit_diffusion_regression
from uqtool.heads.vbll.fit import fit_vbll
from uqtool.heads.vbll.hidden.readout import evidence
from uqtool.heads.vbll.hidden.trained import VariationalTrainer
from uqtool.heads.vc import Discriminators, VcHead, fit_vc
from uqtool.options.heads import HeadSettings, VcObjective

CPU = torch.device("cpu")
# Each class's latents against the prior N(0, I): the shift of their mean, and their deviation.
DISTORTIONS = ((0.0, 1.0), (0.5, 1.0), (1.0, 1.0), (0.0, 0.5), (0.0, 1.5), (1.0, 0.6))


def discriminator_kl() -> dict[str, list[float]]:
    """Return the exact KL of each of six Gaussian classes, and the discriminators' estimate."""
    draws, (shifts, deviations) = Draws(0, CPU), torch.tensor(DISTORTIONS).T
    labels = torch.arange(6000) % len(DISTORTIONS)
    discriminators = Discriminators(1, len(DISTORTIONS), 2, CPU)

    def latents() -> Tensor:
        return shifts[labels, None] + deviations[labels, None] * draws.normal(1, len(labels), 2)

    def loss(step: int) -> Tensor:
        return discriminators.loss(latents(), labels, draws).sum()

    descend(loss, [([discriminators.weights], 0.1)], 200, "discriminators", _silent)
    ratios = torch.cat([discriminators.log_ratio(latents(), labels) for _ in range(10)])
    return {
        "exact": (2 * kl_divergence(Normal(shifts, deviations), Normal(0, 1))).tolist(),
        "estimated": ratios.view(-1, len(DISTORTIONS)).mean(dim=0).tolist(),
    }


def latent_kl(objective: VcObjective, beta: float = 1.0) -> float:
    """Return the mean KL, from its prior, of a Gaussian fitted to each class's new latents."""

    def classes(rows: int, seed: int) -> FitData:
        centres, labels = 0.8 * Draws(9, CPU).normal(3, 6), torch.arange(rows) % 3
        noise = torch.tensor([0.4, 1.0, 1.6])[labels, None] * Draws(seed, CPU).normal(rows, 6)
        return FitData(
            task="classification",
            features=centres[labels] + noise,
            targets=labels,
            classes=3,
            tabular=True,
        )

    settings = HeadSettings(vc_objective=objective, vc_beta=beta, hidden_units=16)
    head, new = fit_vc(replace(classes(600, 0), settings=settings)).head, classes(6000, 1)
    assert isinstance(head, VcHead)
    latents, total = head.encoder(head.scaler(new.features)), 0.0
    for k, mean in enumerate(head.priors.means):
        rows = latents[new.targets == k]
        prior = MultivariateNormal(mean, head.priors.log_variances[k].exp().diag())
        total += float(kl_divergence(MultivariateNormal(rows.mean(dim=0), rows.T.cov()), prior))
    return total / new.classes


def linear_gaussian(
    *, from_prior: bool, eigenbasis: bool = True, diffusion_steps: int = 8, steps: int = 300
) -> dict[str, float]:
    """Compare the sampler with the exact posterior: 200 rows, 8 correlated columns, known noise."""
    draws, noise = Draws(0, CPU), 0.5
    x = draws.normal(200, 8) + 0.7 * draws.normal(200, 1)
    x = x - x.mean(dim=0)
    design = pad(x @ torch.linalg.eigh(x.T @ x).eigenvectors if eigenbasis else x, (0, 1), value=1)
    y = pad(x, (0, 1), value=1) @ draws.normal(9) + noise * draws.normal(200)
    precision = design.T @ design / noise**2 + torch.eye(9)
    covariance = precision.inverse()
    mean, deviation = covariance @ design.T @ y / noise**2, covariance.diagonal().sqrt()
    marginal = design.double() @ design.double().T + noise**2 * torch.eye(200)
    log_evidence = MultivariateNormal(torch.zeros(200).double(), marginal).log_prob(y.double())

    start = Start(
        mean=(torch.zeros(9) if from_prior else mean)[None, None],
        deviation=(torch.ones(9) if from_prior else precision.diagonal().rsqrt())[None, None],
        prior_scale=torch.ones(1),
        noise_scale=torch.full((1,), noise),
    )
    everything = torch.ones(1, 200, dtype=torch.bool)
    model = Regressions(
        design,
        y[None],
        everything,
        start,
        draws,
        diffusion_steps=diffusion_steps,
        learned=False,
        student=False,
    )
    *sampler_rates, _known_scales = model.rates()
    descend(model.loss, sampler_rates, steps, "sampler", _silent)

    samples = model.draw(20_000)[0]
    errors = (samples.T.cov() - covariance) / deviation.outer(deviation)
    return {
        "mean error, in deviations": float(((samples.mean(dim=0) - mean) / deviation).abs().max()),
        "deviation error": float((samples.std(dim=0) / deviation - 1).abs().max()),
        "covariance error": float(errors.abs().max()),
        "evidence - bound": float(log_evidence - model.bound(20_000)[0]),
    }


def linear_rows(weights: Tensor, rows: int, seed: int, outliers: float = 0.0) -> FitData:
    draws = Draws(seed, CPU)
    x = draws.normal(rows, len(weights))
    y = x @ weights + 0.3 * draws.normal(rows)
    y[: int(outliers * rows)] += 15 * draws.normal(int(outliers * rows))
    return FitData(task="regression", features=x, targets=y.double()[:, None], seed=seed)


def sparse_weights(seed: int = 0, **options: int) -> dict[str, float]:
    """Return test NLLs where 5 of 100 weights are not zero and there are 80 rows."""
    weights = pad(torch.tensor([2.0, -1.5, 1.0, -1.0, 0.7]), (0, 95))
    data = replace(
        linear_rows(weights, 80, seed), settings=HeadSettings(noise="gaussian", **options)
    )
    return _both_heads(data, linear_rows(weights, 2000, 100))


def outlying_targets(seed: int = 0, **options: int) -> dict[str, float]:
    """Return NLLs on clean rows, after fitting 300 rows of which a tenth are outliers."""
    weights = Draws(9, CPU).normal(8)
    data, new = linear_rows(weights, 300, seed, outliers=0.1), linear_rows(weights, 2000, 100)
    gaussian = fit_vbll(replace(data, settings=HeadSettings(noise="gaussian"))).head
    return {
        **_both_heads(replace(data, settings=HeadSettings(noise="student-t", **options)), new),
        "vbll with gaussian noise": float(gaussian(new.features).nll(new.targets).mean()),
    }


def _both_heads(data: FitData, new: FitData) -> dict[str, float]:
    heads = {"vbll": fit_vbll(data).head, "diffusion": fit_diffusion_regression(data).head}
    return {name: float(head(new.features).nll(new.targets).mean()) for name, head in heads.items()}


def two_modes(guides: int, seed: int = 0, **options: int) -> dict[str, float]:
    """Return the shares of samples near each slope, where rows lie on y = ±2x in mirrored pairs."""
    draws = Draws(seed, CPU)
    x = draws.normal(20, 1)
    # Rows at the origin suit both lines, so each line has a majority.
    x, noise = torch.cat([x + x.sign(), torch.zeros(20, 1)]), 0.1 * draws.normal(40, 1)
    y = torch.cat([2 * x + noise, -2 * x - noise]).double()
    settings = HeadSettings(noise="student-t", guides=guides, weight_prior="gaussian", **options)
    data = FitData(
        task="regression", features=torch.cat([x, x]), targets=y, settings=settings, seed=seed
    )
    fit = fit_diffusion_regression(data)
    state = fit.head.state_dict()
    slopes = (
        state["samples.weights"][0, 0] * state["targets.deviation"] / state["columns.deviation"]
    )
    return {
        "near +2": float(((slopes - 2).abs() < 0.3).double().mean()),
        "near -2": float(((slopes + 2).abs() < 0.3).double().mean()),
        "bound": fit.details["bound"][0],
    }


def gradient_variances(repeats: int = 200) -> dict[str, float]:
    """Return the summed variance of the gradient in the hidden layer's means, after training.

    The last layer is integrated out, or drawn from its exact posterior given the hidden weights.
    Both estimate the same gradient, and no other way to sample has a better-fitting posterior.
    """
    draws = Draws(0, CPU)
    x = draws.normal(200, 4).double()
    y = (2 * x[:, :1]).sin() + x[:, 1:2] * x[:, 2:3] + 0.2 * draws.normal(200, 1)
    data = FitData(
        task="regression",
        features=x,
        targets=y,
        settings=HeadSettings(hidden_units=20, max_steps=100),
    )
    trainer = VariationalTrainer(data, x, y, torch.ones(1, 200, dtype=torch.bool))
    trainer.train(student=False)
    mean, log_ridge = trainer.mean.requires_grad_(), trainer.log_ridge[0]

    def sampled(design: Tensor) -> Tensor:
        fixed, ridge = design.detach(), pad(log_ridge.exp().expand(design.shape[1] - 1), (0, 1))
        inverse = (fixed.T @ fixed + ridge.diag()).inverse()
        centre = inverse @ fixed.T @ y
        noise = (y * (y - fixed @ centre)).sum() / (len(y) - 1)
        root = torch.linalg.cholesky(noise * inverse)
        weights = centre + root @ draws.normal(len(root), 1).double()
        return (y - design @ weights).square().sum() / (2 * noise)

    pairs = []
    for _ in range(repeats):
        design = trainer.sample_design(x)[0]
        losses = evidence(design, y, torch.ones(200).double(), log_ridge).loss, sampled(design)
        gradients = [torch.autograd.grad(each, mean, retain_graph=True)[0] for each in losses]
        pairs.append(torch.stack(gradients).flatten(1))
    collapsed, both = torch.stack(pairs).unbind(dim=1)
    gaps = both - collapsed
    return {
        "collapsed": float(collapsed.var(dim=0).sum()),
        "last layer sampled": float(both.var(dim=0).sum()),
        "gap in means, in standard errors": float(
            gaps.mean(dim=0).norm() / gaps.std(dim=0).norm() * math.sqrt(repeats)
        ),
    }


def _silent(step: str) -> None:
    pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=1, help="for the diffusion head's problems")
    seeds = parser.parse_args().seeds

    def show(title: str, figures: dict) -> None:
        rounded = {
            name: torch.tensor(value).double().round(decimals=3) for name, value in figures.items()
        }
        print(f"{title}: " + ", ".join(f"{k} {v.tolist()}" for k, v in rounded.items()), flush=True)

    show("vc, each class's KL", discriminator_kl())
    objectives: tuple[VcObjective, ...] = "full", "no-discriminator", "softmax"
    for beta in (HeadSettings.vc_beta, 1.0):
        show(
            f"vc, latents' KL at beta {beta}", {each: latent_kl(each, beta) for each in objectives}
        )
    show("diffusion from the posterior", linear_gaussian(from_prior=False))
    show("diffusion from the prior", linear_gaussian(from_prior=True, steps=600))
    for steps in (1, 8):
        figures = linear_gaussian(from_prior=False, eigenbasis=False, diffusion_steps=steps)
        show(f"diffusion in the raw basis, {steps} SDE steps", figures)
    for seed in range(seeds):
        show(f"sparse weights, seed {seed}", sparse_weights(seed))
        show(f"outliers, seed {seed}", outlying_targets(seed))
        for guides in (1, 8):
            show(f"two modes, {guides} guides, seed {seed}", two_modes(guides, seed))
    show("collapsed gradients", gradient_variances(1000))


if __name__ == "__main__":
    main()

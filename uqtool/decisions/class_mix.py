"""A batch's class mix from its probabilities alone (Saerens, Latinne and Decaestecker, 2002)."""

import torch
from torch import Tensor

from uqtool.decisions.ood import Scores
from uqtool.decisions.reference import Reference
from uqtool.metrics.drift import drift, largest, score_check

MOST_STEPS, TOLERANCE = 500, 1e-6
WATCHED_SCORES = ("combined", "entropy", "mahalanobis", "neighbours", "early-mahalanobis")
RISK = 0.05  # of leaving a batch whose inputs have not changed
HARMLESS_DRIFT = 0.02


def estimate_mix(
    log_probs: Tensor,  # (rows, classes)
    assumed: Tensor,  # (classes,)
    pseudo_rows: float = 0,
) -> Tensor:
    """Run EM, with pseudo-rows of the assumed mix: at least as many as there are classes."""
    likelihoods, mix = log_probs.double().exp() / assumed, assumed
    pseudo_rows = max(pseudo_rows, len(mix))
    for _ in range(MOST_STEPS):
        counts = mix * ((1 / (likelihoods @ mix)) @ likelihoods)
        before, mix = mix, (counts + pseudo_rows * assumed) / (len(log_probs) + pseudo_rows)
        if (mix - before).abs().max() < TOLERANCE:
            break
    return mix


def pseudo_rows_for(log_probs: Tensor, reference: Reference) -> float:
    """Return the Dirichlet prior's weight that would spread the classes' shares as they are.

    With many classes and few rows of each, following their chance counts costs more than it gains.
    """
    assert reference.log_probs is not None
    assumed, variance = reference.class_mix, reference.log_probs.double().exp().var(dim=0) + 1e-12
    rows, gaps = len(log_probs), log_probs.exp().mean(dim=0) - assumed
    excess = float((rows * gaps.square() / variance).mean()) - 1
    information = float((variance / (assumed * (1 - assumed)).clamp_min(1e-12)).clamp(max=1).mean())
    return rows * information / max(excess, 1e-3)


def mix_errors(log_probs: Tensor, assumed: Tensor, mix: Tensor) -> Tensor:  # (classes,)
    """Return each share's standard error, from the curvature of the likelihood."""
    likelihoods = log_probs.double().exp() / assumed
    slopes = likelihoods / (likelihoods @ mix)[:, None]
    covariance = torch.linalg.inv(slopes.T @ slopes + torch.diag(len(mix) * assumed / mix.square()))
    along = covariance.sum(dim=1)  # the shares sum to one
    return (covariance.diagonal() - along.square() / along.sum()).clamp_min(0).sqrt()


def only_the_mix_changed(reference: Reference, scores: Scores, mix: Tensor) -> bool:
    """EM reads a model's new mistakes as a new mix, so the rows must still look as they did."""
    assert reference.labels is not None
    weights = (mix / reference.class_mix)[reference.labels].cpu().numpy()
    own = None if reference.groups is None else reference.groups.cpu().numpy()
    checks = {
        name: score_check(usual.cpu().numpy(), scores[name].cpu().numpy(), (own, None), weights)
        for name in WATCHED_SCORES
        if name in scores and (usual := reference.score(name)) is not None
    }
    return bool(largest([*drift(checks, 0, RISK).values()])["low"] <= HARMLESS_DRIFT)

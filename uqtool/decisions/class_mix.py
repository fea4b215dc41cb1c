"""A batch's class mix from its probabilities alone (Saerens, Latinne and Decaestecker, 2002)."""

import torch
from torch import Tensor

from uqtool.decisions.ood import Scores
from uqtool.decisions.reference import Reference
from uqtool.metrics.drift import drift, largest, score_check
from uqtool.metrics.estimates import Groups

MOST_STEPS, TOLERANCE = 500, 1e-6
WATCHED_SCORES = ("combined", "entropy", "mahalanobis", "neighbours", "early-mahalanobis")
RISK = 0.05  # of leaving a batch whose inputs have not changed
HARMLESS_DRIFT = 0.02


def estimate_mix(log_probs: Tensor, assumed: Tensor) -> Tensor:  # (rows, classes), (classes,)
    """Run EM, with as many pseudo-rows of the assumed mix as there are classes."""
    likelihoods, mix = log_probs.double().exp() / assumed, assumed
    for _ in range(MOST_STEPS):
        counts = mix * ((1 / (likelihoods @ mix)) @ likelihoods)
        before, mix = mix, (counts + len(mix) * assumed) / (len(log_probs) + len(mix))
        if (mix - before).abs().max() < TOLERANCE:
            break
    return mix


def mix_errors(log_probs: Tensor, assumed: Tensor, mix: Tensor) -> Tensor:  # (classes,)
    """Return each share's standard error, from the curvature of the likelihood."""
    likelihoods = log_probs.double().exp() / assumed
    slopes = likelihoods / (likelihoods @ mix)[:, None]
    covariance = torch.linalg.inv(slopes.T @ slopes + torch.diag(len(mix) * assumed / mix.square()))
    along = covariance.sum(dim=1)  # the shares sum to one
    return (covariance.diagonal() - along.square() / along.sum()).clamp_min(0).sqrt()


def only_the_mix_changed(reference: Reference, scores: Scores, mix: Tensor, groups: Groups) -> bool:
    """EM reads a model's new mistakes as a new mix, so the rows must still look as they did."""
    assert reference.labels is not None
    weights = (mix / reference.class_mix)[reference.labels].cpu().numpy()
    own = None if reference.groups is None else reference.groups.cpu().numpy()
    checks = {
        name: score_check(usual.cpu().numpy(), scores[name].cpu().numpy(), (own, groups), weights)
        for name in WATCHED_SCORES
        if name in scores and (usual := reference.score(name)) is not None
    }
    return bool(largest([*drift(checks, 0, RISK).values()])["low"] <= HARMLESS_DRIFT)

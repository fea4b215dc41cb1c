"""Small seeded problems for the heads' tests."""

import torch

from uqtool.heads.base import FitData


def blobs(rows, width=12, classes=4, separation=0.7, seed=0):
    """Return overlapping Gaussian classes. The classes are the same for every seed."""
    means = torch.randn(classes, width, generator=torch.Generator().manual_seed(99)) * separation
    labels = torch.arange(rows) % classes
    noise = torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))
    return FitData(
        task="classification", features=means[labels] + noise + 1, targets=labels, classes=classes
    )


def lines(rows, width=6, targets=2, noise=0.5, seed=0):
    """Return noisy linear targets. The weights are the same for every seed."""
    weights = torch.randn(width, targets, generator=torch.Generator().manual_seed(99))
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(rows, width, generator=generator)
    values = features @ weights + 3 + noise * torch.randn(rows, targets, generator=generator)
    return FitData(task="regression", features=features, targets=values.double())


def problem(task, rows, **options):
    return (blobs if task == "classification" else lines)(rows, **options)

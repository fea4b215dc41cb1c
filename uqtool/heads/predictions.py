"""What heads return: a predictive distribution for each row, and its two kinds of uncertainty."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self, TypeVar

import numpy as np
import torch
from scipy.special import ndtri, stdtr, stdtrit
from torch import Tensor
from torch.special import ndtr

from uqtool.metrics.estimates import Array, Frame

ONE_DEVIATION = 0.6827  # the share of a Gaussian within it
TILT = 1e-7  # of a doubted row's logits, so that its likeliest class stays so
UNKNOWN_SPREAD = 100.0  # deviations


def entropy(log_probs: Tensor) -> Tensor:
    """Return the entropy in nats over the last axis."""
    return -(log_probs.exp() * log_probs).sum(dim=-1)


@dataclass(frozen=True, kw_only=True)
class ClassPrediction:
    log_probs: Tensor  # (rows, classes), float64
    aleatoric: Tensor | None = None  # (rows,), nats
    epistemic: Tensor | None = None  # (rows,), nats
    ood_score: Tensor | None = None  # (rows,), a head's own outlier score, if it has one

    @classmethod
    def from_logits(cls, logits: Tensor) -> "ClassPrediction":
        return cls(log_probs=logits.double().log_softmax(dim=-1))

    @classmethod
    def split(cls, logits: Tensor, softening: Tensor) -> "ClassPrediction":
        """Divide the entropy H into H/τ (aleatoric) and the rest, where τ is the softening."""
        log_probs = logits.double().log_softmax(dim=-1)
        total = entropy(log_probs)
        aleatoric = total / softening
        return cls(log_probs=log_probs, aleatoric=aleatoric, epistemic=total - aleatoric)

    @property
    def outlier_score(self) -> Tensor | None:
        return self.epistemic if self.ood_score is None else self.ood_score

    def with_logits(self, logits: Tensor) -> "ClassPrediction":
        """Predict from other logits. The same share of the doubt is epistemic."""
        if self.aleatoric is None or self.epistemic is None:
            return replace(self, log_probs=logits.log_softmax(dim=1))
        found = self.split(logits, 1 + self.epistemic / self.aleatoric.clamp_min(1e-30))
        return replace(found, ood_score=self.ood_score)

    def nll(self, labels: Tensor) -> Tensor:  # (rows,) -> (rows,)
        return -self.log_probs.gather(1, labels[:, None])[:, 0]

    def log_odds(self, positive: int) -> Tensor:  # (rows,)
        """Of one class against the rest. Unlike its probability, they never round to a tie."""
        others = torch.cat([self.log_probs[:, :positive], self.log_probs[:, positive + 1 :]], dim=1)
        return self.log_probs[:, positive] - others.logsumexp(dim=1)

    def shifted(self, shift: Tensor | None) -> Self:
        """Follow a new class mix. `shift` is each class's log of new share over old."""
        if shift is None:
            return self
        return replace(self, log_probs=(self.log_probs + shift).log_softmax(dim=1))

    def with_flat_prediction(self, rows: Tensor, spread: Tensor | None) -> Self:
        """Give the marked rows every class alike. All of that doubt is epistemic."""
        flat = (TILT * self.log_probs.exp()).log_softmax(dim=1)
        flattened = replace(self, log_probs=flat.where(rows[:, None], self.log_probs))
        if self.aleatoric is None or self.epistemic is None:
            return flattened
        epistemic = (entropy(flat) - self.aleatoric).where(rows, self.epistemic)
        return replace(flattened, epistemic=epistemic)


@dataclass(frozen=True, kw_only=True)
class NumberPrediction(ABC):
    """Independent distributions over each target. Every tensor is (rows, targets), float64."""

    mean: Tensor
    aleatoric: Tensor  # a variance
    epistemic: Tensor | None = None  # a variance

    @property
    def std(self) -> Tensor:
        return (self.aleatoric + (0 if self.epistemic is None else self.epistemic)).sqrt()

    def rescaled(self, mean: Tensor, factor: Tensor) -> Self:
        """Take this mean, and multiply both variances by the factor."""
        aleatoric = self.aleatoric * factor
        epistemic = None if self.epistemic is None else self.epistemic * factor
        return replace(self, mean=mean, aleatoric=aleatoric, epistemic=epistemic)

    def interval(self, coverage: float) -> tuple[Tensor, Tensor]:
        """Return the ends of the central interval that holds this much probability."""
        return self.quantile((1 - coverage) / 2), self.quantile((1 + coverage) / 2)

    def nonconformity(self, targets: Tensor) -> Tensor:
        return (targets - self.mean).abs() / self._deviation()

    def within(self, nonconformity: Tensor) -> tuple[Tensor, Tensor]:  # given (targets,)
        """Return the ends of the values that conform at least so well."""
        reach = nonconformity * self._deviation()
        return self.mean - reach, self.mean + reach

    def with_flat_prediction(self, rows: Tensor, spread: Tensor | None) -> Self:
        """Make the marked rows as unsure as the targets' whole range."""
        spread = UNKNOWN_SPREAD * self.aleatoric.sqrt() if spread is None else spread
        added = spread.square() * rows[:, None]
        if self.epistemic is None:
            return replace(self, aleatoric=self.aleatoric + added)
        return replace(self, epistemic=self.epistemic + added)

    def _deviation(self) -> Tensor:
        # From quantiles, since heavy tails can make the variance say little of a typical error.
        low, high = self.interval(ONE_DEVIATION)
        return (high - low) / 2

    @abstractmethod
    def nll(self, targets: Tensor) -> Tensor: ...

    @abstractmethod
    def cdf(self, targets: Tensor) -> Tensor: ...

    @abstractmethod
    def quantile(self, level: float) -> Tensor: ...

    @abstractmethod
    def crps(self, targets: Tensor) -> Tensor: ...


@dataclass(frozen=True, kw_only=True)
class GaussianPrediction(NumberPrediction):
    def nll(self, targets: Tensor) -> Tensor:
        z = (targets - self.mean) / self.std
        return (z.square() + math.log(2 * math.pi)) / 2 + self.std.log()

    def cdf(self, targets: Tensor) -> Tensor:
        return ndtr((targets - self.mean) / self.std)

    def quantile(self, level: float) -> Tensor:
        return self.mean + self.std * float(ndtri(level))

    def crps(self, targets: Tensor) -> Tensor:
        z = (targets - self.mean) / self.std
        density = torch.exp(-z.square() / 2) / math.sqrt(2 * math.pi)
        return self.std * (z * (2 * ndtr(z) - 1) + 2 * density - 1 / math.sqrt(math.pi))


@dataclass(frozen=True, kw_only=True)
class StudentPrediction(NumberPrediction):
    dof: Tensor  # above 2, so that the variance is finite

    @property
    def scale(self) -> Tensor:
        return self.std * (1 - 2 / self.dof).sqrt()

    def nll(self, targets: Tensor) -> Tensor:
        z = (targets - self.mean) / self.scale
        return student_nll(z.square(), self.dof) + self.scale.log()

    def cdf(self, targets: Tensor) -> Tensor:
        z = ((targets - self.mean) / self.scale).detach()
        return z.new_tensor(stdtr(self.dof.cpu().numpy(), z.cpu().numpy()))

    def quantile(self, level: float) -> Tensor:
        if torch.compiler.is_compiling():  # ONNX has no such function, so a polynomial stands in
            nodes = (1 + np.cos(np.pi * (np.arange(40) + 0.5) / 40)) / 4  # of 1 / dof
            terms = np.polyfit(nodes, stdtrit(1 / nodes, level), 10).tolist()
            return self.mean + self.scale * reduce(lambda a, b: a / self.dof + b, terms)
        return self.mean + self.scale * self.mean.new_tensor(stdtrit(self.dof.cpu().numpy(), level))

    def crps(self, targets: Tensor) -> Tensor:
        z, dof = (targets - self.mean) / self.scale, self.dof
        density = (-student_nll(z.square(), dof)).exp()
        beta_ratio = (_log_half_beta(dof - 0.5) - 2 * _log_half_beta(dof / 2)).exp()
        spread = 2 * (density * (dof + z.square()) - dof.sqrt() * beta_ratio) / (dof - 1)
        return self.scale * (z * (2 * self.cdf(targets) - 1) + spread)


def student_nll(squares: Tensor, dof: Tensor) -> Tensor:
    """Return −log density of the standard Student-t, at points given by their squares."""
    return (dof + 1) / 2 * (squares / dof).log1p() + dof.log() / 2 + _log_half_beta(dof / 2)


def _log_half_beta(x: Tensor) -> Tensor:
    """Return log B(1/2, x)."""
    return math.log(math.pi) / 2 + x.lgamma() - (x + 0.5).lgamma()


Prediction = ClassPrediction | NumberPrediction
P = TypeVar("P", bound=Prediction)


def concatenate(parts: Sequence[P]) -> P:
    """Join predictions of one kind along their rows."""
    names = [name for name, value in vars(parts[0]).items() if value is not None]
    joined: Any = {name: torch.cat([getattr(part, name) for part in parts]) for name in names}
    return replace(parts[0], **joined)


def softening(logit_variance: Tensor) -> Tensor:  # (rows, classes) -> (rows,)
    """Return τ such that softmax(μ/τ) approximates the mean of softmax(l) over l ~ N(μ, v)."""
    # The probit constant π/8 applies to the difference of two logits, which has twice the variance.
    constant = math.pi / 4 if logit_variance.shape[1] == 2 else math.pi / 8
    return (1 + constant * logit_variance.double().mean(dim=1)).sqrt()


def some_rows(prediction: P, rows: Tensor) -> P:
    parts = {name: x[rows] for name, x in vars(prediction).items() if x is not None}
    return replace(prediction, **parts)


def as_array(values: Tensor | None, like: Tensor | None = None) -> Array:
    """A part that the head lacks becomes NaN, in the shape of `like`."""
    if values is None:
        assert like is not None
        values = like.new_full(like.shape, float("nan"))
    return values.detach().cpu().numpy()


def optional_array(values: Tensor | None) -> Array | None:
    return None if values is None else as_array(values)


def as_frame(tensors: Mapping[str, Tensor]) -> Frame:
    return {name: as_array(values) for name, values in tensors.items()}

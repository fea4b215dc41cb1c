"""What sets NVIB in a model, and its stored forms: the taus or tuned numbers, and the prior."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqtool.errors import InputError

GROUPS = ("encoder", "cross", "decoder")
# Vectors of one length, as after a layer norm with no gain, have no spread in ‖z‖².
# tau_alpha acts through that spread, so it must stay above zero.
SMALLEST_EPS = 1e-9


@dataclass(frozen=True)
class Tau:
    """One group's taus. The defaults are the identity."""

    alpha: float = math.inf  # lower gives the prior more attention; infinity gives it none
    sigma: float = 0.0  # a token's standard deviation, as a fraction of the prior's

    def __post_init__(self) -> None:
        if not self.alpha > -math.inf:
            raise InputError(
                f"tau_alpha is {self.alpha}. Give a number, or inf for no attention to the prior."
            )
        if not 0 <= self.sigma < math.inf:
            raise InputError(f"tau_sigma is {self.sigma}. Give a finite number, 0 or more.")

    @property
    def is_identity(self) -> bool:
        return self.alpha == math.inf and self.sigma == 0


@dataclass(frozen=True)
class Taus:
    """The taus of every group. A model ignores those of a group that it lacks."""

    encoder: Tau = Tau()
    cross: Tau = Tau()
    decoder: Tau = Tau()

    @classmethod
    def of(cls, by_group: Mapping[str, Tau]) -> "Taus":
        """Return the given groups' taus, with the other groups at identity."""
        if odd := [name for name in by_group if name not in GROUPS]:
            raise InputError(f"There is no attention group {odd[0]!r}. Use {', '.join(GROUPS)}.")
        return cls(**by_group)

    def __getitem__(self, group: str) -> Tau:
        return getattr(self, group)

    @property
    def is_identity(self) -> bool:
        return all(self[group].is_identity for group in GROUPS)

    def to_json(self) -> dict[str, dict[str, float | None]]:
        """Return plain data for strict JSON, where an infinite tau_alpha is null."""
        return {
            group: {
                "tau_alpha": None if self[group].alpha == math.inf else self[group].alpha,
                "tau_sigma": self[group].sigma,
            }
            for group in GROUPS
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Taus":
        by_group = {}
        for group, entry in data.items():
            match entry:
                case {
                    "tau_alpha": int() | float() | None as alpha,
                    "tau_sigma": int() | float() as sigma,
                } if len(entry) == 2:
                    by_group[group] = Tau(math.inf if alpha is None else alpha, sigma)
                case _:
                    raise InputError(
                        f"The taus of {group!r} are {entry!r}. "
                        "Give tau_alpha (a number or null) and tau_sigma (a number)."
                    )
        return cls.of(by_group)


@dataclass(frozen=True)
class Setting:
    """One group's regularisation in terms that mean the same on every model."""

    prior_mass: float = 0.0  # the mean share of attention that the prior should get
    tau_sigma: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.prior_mass < 1:
            raise InputError(f"The prior mass is {self.prior_mass}. Give 0 or more, below 1.")


class Prior(NamedTuple):
    """Statistics, in float64 on the CPU, of the vectors z that a layer's keys and values read."""

    mu: Tensor  # (width,) mean of z
    var: Tensor  # (width,) variance of z
    log_alpha: Tensor  # () mean of ‖z‖² / 2s, where s is the inverse of the score scaling
    eps: Tensor  # () standard deviation of ‖z‖² / 2s


class Tuned(NamedTuple):
    """What a gradient fit sets in place of the taus, in float64 on the CPU."""

    token_var: Tensor  # (width,)
    mean: Tensor  # (width,) the prior's, in its key and its value
    bias: Tensor  # (heads,) c_0


State = Taus | Mapping[str, Tuned]  # the paper's two numbers a group, or a fit's for each layer


@dataclass
class Moments:
    """Streaming moments of z and, last, ‖z‖² / 2s, exact even when the mean dwarfs the spread."""

    count: int = 0
    mean: Any = 0.0  # (width + 1,) in float64, once there are vectors
    squared_deviations: Any = 0.0

    @classmethod
    def of(cls, vectors: Tensor, scaling: float) -> "Moments":  # (tokens, width)
        z = vectors.detach().cpu().double()
        columns = torch.cat([z, z.square().sum(dim=1, keepdim=True) * scaling / 2], dim=1)
        mean = columns.mean(dim=0)
        return cls(len(z), mean, (columns - mean).square().sum(dim=0))

    def merge(self, other: "Moments") -> None:
        """Count the vectors that `other` saw as well."""
        if other.count:
            shift, share = other.mean - self.mean, other.count / (self.count + other.count)
            between = shift.square() * self.count * share
            self.squared_deviations = self.squared_deviations + other.squared_deviations + between
            self.mean = self.mean + shift * share
            self.count += other.count

    def prior(self, layer: str) -> Prior:
        if self.count < 2:
            raise InputError(
                f"Attention layer {layer} saw {self.count} real tokens; its prior needs two. "
                "Run the whole model, decoder included, on more rows."
            )
        var = self.squared_deviations / (self.count - 1)
        if not var.isfinite().all():
            raise InputError(
                f"The inputs of attention layer {layer} are not finite. "
                "Run the model in bfloat16 or float32."
            )
        return Prior(self.mean[:-1], var[:-1], self.mean[-1], var[-1].sqrt().clamp(SMALLEST_EPS))


def to_tensors(layers: Mapping[str, Prior] | Mapping[str, Tuned]) -> dict[str, Tensor]:
    """Flatten to `LAYER.FIELD`. Each tensor owns its memory, as safetensors requires."""
    return {
        f"{layer}.{field}": tensor.detach().clone()
        for layer, numbers in layers.items()
        for field, tensor in numbers._asdict().items()
    }


def from_tensors(
    kind: Any, tensors: Mapping[str, Tensor], sizes: Mapping[str, tuple[int, int]]
) -> dict[str, Any]:
    """Undo `to_tensors` for a `Prior` or a `Tuned` in layers of these widths and heads."""
    expected: dict[str, tuple[int, ...]] = {}
    for layer, (width, heads) in sizes.items():
        shapes = {"log_alpha": (), "eps": (), "bias": (heads,)}
        expected |= {f"{layer}.{field}": shapes.get(field, (width,)) for field in kind._fields}
    for key in sorted(expected.keys() | tensors.keys()):
        found = tuple(tensors[key].shape) if key in tensors else "absent"
        if found != expected.get(key):
            raise InputError(
                f"The prior does not fit this model: {key} is {found}, and should be "
                f"{expected.get(key, 'absent')}. Estimate the prior on this model."
            )
        negative = key.endswith(("var", ".eps")) and (tensors[key] < 0).any()
        if negative or not tensors[key].isfinite().all():
            raise InputError(f"The prior's {key} is damaged. Estimate the prior again.")
    return {
        layer: kind(*(tensors[f"{layer}.{field}"].cpu().double() for field in kind._fields))
        for layer in sizes
    }

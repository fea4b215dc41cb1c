"""What every head is given, and what it gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform, get_args, get_type_hints

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from uqtool.heads.predictions import Prediction
from uqtool.options.heads import HeadSettings
from uqtool.options.values import Problem
from uqtool.sampling import INDEPENDENT, Relations, numbered

Layers = Mapping[str, Tensor]  # pooled from before the last one, by name


@dataclass_transform(kw_only_default=True, eq_default=False)
class Frozen(nn.Module):
    """Declare fields as in a dataclass: each a `Tensor` or another `Frozen`, optionally `| None`.

    An optional one may default to None. The field names are the keys in a checkpoint, so a renamed
    one needs a line in `STORED_NAMES`.
    """

    _defaults: ClassVar[dict[str, None]]

    def __init_subclass__(cls) -> None:
        unset = (name for name, value in vars(cls).items() if value is None)
        cls._defaults = dict.fromkeys(name for name in unset if name in cls.__annotations__)
        for name in cls._defaults:
            delattr(cls, name)  # on the class, it would hide the module's own tensor

    def __init__(self, **fields: "Tensor | Frozen | None") -> None:
        super().__init__()
        for name, value in (self._defaults | fields).items():
            if isinstance(value, Frozen):
                self.add_module(name, value)
            else:
                self.register_buffer(name, None if value is None else value.detach())
        self.__post_init__()

    def __post_init__(self) -> None:
        """Derive what is not stored, such as flags: an exported graph cannot branch on a tensor."""

    def changed(self, **changes: "Tensor | Frozen | None") -> Self:
        fields: Any = self._buffers | self._modules | changes
        return type(self)(**fields)

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], prefix: str = "") -> Self:
        """Invert `state_dict`. Raises KeyError for a required tensor that is absent."""
        fields: dict[str, Tensor | Frozen | None] = {}
        for name, hint in get_type_hints(cls).items():
            kind, *optional = get_args(hint) or (hint,)
            key = prefix + name
            if kind is Tensor:
                fields[name] = tensors.get(key) if optional else tensors[key]
            elif isinstance(kind, type) and issubclass(kind, Frozen):
                stored = any(other.startswith(f"{key}.") for other in tensors)
                absent = optional and not stored
                fields[name] = None if absent else kind.from_tensors(tensors, f"{key}.")
        return cls(**fields)


class Linear(Frozen):
    """An affine map of the raw features: a checkpoint's own last layer, or a probe."""

    weight: Tensor  # (outputs, width)
    bias: Tensor  # (outputs,)

    def forward(self, features: Tensor) -> Tensor:  # (rows, width) -> (rows, outputs)
        return features.to(self.weight.dtype) @ self.weight.T + self.bias


@dataclass(frozen=True, kw_only=True)
class LatentSpace:
    """Rows and each class's Gaussian prior, projected on one plane of a head's latent space."""

    points: Tensor  # (rows, 2)
    centres: Tensor  # (classes, 2)
    covariances: Tensor  # (classes, 2, 2)


class Head(Frozen):
    """A fitted last layer: deterministic, differentiable in the features, one row at a time."""

    kind: ClassVar[str]  # names the class in a checkpoint

    def forward(self, features: Tensor) -> Prediction:  # (rows, width)
        raise NotImplementedError

    def read(self, features: Tensor, layers: Layers) -> Prediction:
        """Predict from all that a pass gave. Most heads need only the last layer."""
        return self(features)

    def latent_space(self, features: Tensor, layers: Layers | None = None) -> LatentSpace | None:
        """Return what a report can draw of these rows, if the head has a latent space."""
        return None


class TreeInputs(NamedTuple):
    """How a table's features give back its columns, which trees read as they are."""

    loadings: NDArray[np.float64]  # (features, columns)
    categories: NDArray[np.int64]  # (columns,): how many, or 0 for numbers


@dataclass(frozen=True, kw_only=True)
class FitData:
    task: Problem
    features: Tensor  # (rows, width), float32 or float64
    layers: dict[str, Tensor] = field(default_factory=dict)  # earlier ones, by name
    targets: Tensor  # (rows,) class indices, or (rows, targets) float64
    classes: int = 0  # a class may have no rows
    own_head: Linear | None = None  # the checkpoint's, where it predicts these targets
    tabular: bool = False  # the columns have unrelated units
    tree_inputs: TreeInputs | None = None  # for a table
    boosted: Any = None  # a `Boosted`, which the default head then builds on
    calendar: Sequence[int] = ()  # the features that are parts of a date
    is_fused: bool = False  # from several depths, and scaled already
    relations: Relations = INDEPENDENT  # no fold divides a group, or looks back in time
    folds: tuple[tuple[Tensor, Tensor], ...] = ()  # rows to train on and to hold out, if given
    unlabelled: Any = None  # an `Unlabelled`, which adds the pool's voters to a classifier
    holds_out_all: bool = False  # however many the rows are, as a guarantee may need each one
    prior_rows: int = 0  # the last so many rows are prior knowledge: always fitted, never held out
    seed: int = 0
    settings: HeadSettings = field(default_factory=HeadSettings)
    progress: Callable[[str], None] = lambda step: None

    @property
    def classifies(self) -> bool:
        return self.task == "classification"

    def take(self, rows: Any) -> "FitData":
        layers = {name: each[rows] for name, each in self.layers.items()}
        return replace(
            self,
            features=self.features[rows],
            layers=layers,
            folds=(),
            boosted=None,
            targets=self.targets[rows],
            relations=self.relations.take(torch.as_tensor(rows).cpu().numpy()),
        )

    def with_settings(self, **changes: Any) -> "FitData":
        return replace(self, settings=replace(self.settings, **changes))

    def all_rows(self) -> Tensor:
        return torch.arange(len(self.targets), device=self.targets.device)

    def observed(self) -> "FitData":
        rows = slice(len(self.targets) - self.prior_rows)
        return replace(self, features=self.features[rows], targets=self.targets[rows], prior_rows=0)

    def groups(self) -> Tensor:  # (rows,), numbered from 0
        if self.relations.groups is None:
            return self.all_rows()
        return torch.from_numpy(numbered(self.relations.groups)).to(self.targets.device)

    def lone_rows(self) -> Tensor:  # (rows,), boolean
        """Mark the rows whose class no other row or group has, and the model does not know."""
        if not self.classifies or self.own_head is not None:
            return torch.zeros(len(self.targets), dtype=torch.bool, device=self.targets.device)
        return self.groups_by_class()[self.targets] == 1

    def groups_by_class(self) -> Tensor:  # (classes,)
        if self.relations.groups is None:
            return self.class_counts()
        pairs = (self.groups() * self.classes + self.targets).unique()
        return torch.bincount(pairs % self.classes, minlength=self.classes)

    def class_counts(self) -> Tensor:  # (classes,)
        return torch.bincount(self.targets, minlength=self.classes)


@dataclass(frozen=True, kw_only=True)
class Fit:
    """A head fitted on all the rows, and how it did on rows that were kept from it."""

    head: Head
    held_out_rows: Tensor  # indices into the fitting rows
    held_out: Prediction  # for those rows, in that order
    details: dict[str, Any] = field(default_factory=dict)  # what was chosen; strict JSON
    warnings: tuple[str, ...] = ()
    fold_heads: tuple[Head, ...] = ()  # if it has them: one without each of `make_folds`

    def with_details(self, **more: Any) -> "Fit":
        return replace(self, details=self.details | more)


Fitter = Callable[[FitData], Fit]

"""What identifies a backbone, and what is known of it once it has been loaded."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import BaseModel
from torch import Tensor

from uqtool.options.values import Dtype, Pooling


class BackboneSpec(BaseModel, extra="forbid"):
    """Everything that decides a backbone's features. A checkpoint stores it."""

    model: str  # a Hub id, a folder, or the timm architecture of `weights`
    revision: str | None = None
    weights: str | None = None
    weights_hash: str = ""
    settings_hash: str = ""  # of the configuration, the tokenizer and the image processor
    image_size: int | None = None
    max_length: int | None = None
    pooling: Pooling | None = None


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """How to run a backbone. Never stored: a checkpoint cannot grant itself trust."""

    device: str = "cpu"
    dtype: Dtype = "float32"
    batch_size: int | None = None
    compile: bool = False
    trust_remote_code: bool = False
    allow_pickle: bool = False


@dataclass(frozen=True, kw_only=True)
class OwnHead:
    weight: Tensor  # (outputs, width)
    bias: Tensor  # (outputs,)
    labels: list[str]
    synonyms: list[list[str]]  # for each label; may be empty
    problem: str | None = None  # transformers' `problem_type`


@dataclass(frozen=True, kw_only=True)
class Card:
    """Cached with the features, so that a second run need not load the model."""

    architecture: str
    features: str  # where they are taken, in words
    width: int
    preprocessing: dict[str, Any]
    own_head: OwnHead | None = None
    warnings: tuple[str, ...] = ()


class Features(NamedTuple):
    last: Tensor  # (rows, width), what heads read
    early: Tensor | None = None  # (rows, channels), pooled from an earlier layer of an image model

    def take(self, rows: Tensor | slice) -> "Features":
        return Features(self.last[rows], None if self.early is None else self.early[rows])

    def to(self, device: str) -> "Features":
        return Features(self.last.to(device), None if self.early is None else self.early.to(device))

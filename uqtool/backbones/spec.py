"""What identifies a backbone, and what is known of it once it has been loaded."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel
from torch import Tensor

from uqtool.backbones.stages import Stage
from uqtool.options.values import Dtype, Pooling

LOADER = 3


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
    base_revision: str | None = None  # of an adapter's base
    # 1 ignored a training file's preprocessing, some tokenizers' files and the newer settings of
    # sentence-transformers. 2 ended a chat's answer with EOS, whatever its template. A head that
    # was fitted under either needs the same features for good.
    loader: int = 1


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

    @property
    def may_regress(self) -> bool:
        """transformers trains one output as a number, unless told otherwise."""
        return self.problem == "regression" or (self.problem is None and len(self.bias) == 1)


@dataclass(frozen=True, kw_only=True)
class BackboneInfo:
    """Cached with the features, so that a second run need not load the model."""

    architecture: str = ""
    features: str = ""  # where they are taken, in words
    width: int = 0
    preprocessing: dict[str, Any] = field(default_factory=dict)
    own_head: OwnHead | None = None
    warnings: tuple[str, ...] = ()
    stages: tuple[Stage, ...] = ()

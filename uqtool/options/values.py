"""The values that options can take. Imports nothing heavy, so that `--help` answers at once."""

from typing import Literal

Task = Literal["classification", "regression"]
TextTask = Literal["summarisation", "translation", "language-modelling"]
Modality = Literal["image", "text", "audio", "table", "vector"]
Pooling = Literal["mean", "cls", "last", "max"]
Dtype = Literal["float32", "bfloat16", "float16"]
Decimal = Literal["point", "comma"]
OodScore = Literal[
    "combined",
    "max-probability",
    "entropy",
    "energy",
    "epistemic",
    "mahalanobis",
    "relative-mahalanobis",
    "neighbours",
    "early-mahalanobis",
    "length",
]

DEFAULT_CHECKPOINT = "uq-checkpoint"
DEFAULT_REPORT = "uq-report"

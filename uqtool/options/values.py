"""The values that options can take."""

from typing import Literal

Problem = Literal["classification", "regression"]  # what a head can be fitted for
TextTask = Literal["summarisation", "translation", "language-modelling"]
Modality = Literal["image", "text", "audio", "table", "vector", "scores", "words", "question"]
Grade = Literal["contains", "exact", "f1"]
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

HEAD_PROBLEMS: dict[str, Problem | None] = {  # each --task of fit-head; None if it has its own head
    "classification": "classification",
    "regression": "regression",
    "multi-label": None,
    "tokens": None,
    "answer": None,
}
TABLE_OUTPUTS = (".parquet", ".csv", ".jsonl")
DEFAULT_CHECKPOINT = "uq-checkpoint"
DEFAULT_REPORT = "uq-report"
LEAST_PROBABILITY = 1e-9  # stands for a logged zero, whose NLL would be infinite
TARGETS = ("target_error", "target_recall", "target_precision", "miss_cost")  # one at a time
DATA_OPTIONS = ("data", "test_data", "prior_data")  # which may be repeated


class Several(tuple[str, ...]):
    """The sources of a repeated --data, whose rows are joined."""

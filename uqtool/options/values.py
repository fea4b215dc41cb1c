"""The values that options can take, and how an option is declared with its help and limits."""

from dataclasses import field
from typing import Any, Literal

Problem = Literal["classification", "regression"]  # what a head can be fitted for
TextTask = Literal["summarisation", "translation", "language-modelling"]
Modality = str  # one of these, or a form of input that a task reads for itself
MODALITIES = ("image", "text", "audio", "table", "vector", "scores")
Grade = Literal["contains", "exact", "f1"]
BoxFormat = Literal["xywh", "xyxy", "cxcywh"]
Pooling = Literal["mean", "cls", "last", "max"]
Dtype = Literal["float32", "bfloat16", "float16"]
Decimal = Literal["point", "comma"]
OodScore = Literal[  # checkpoints store scores in this order, so a new one goes last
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

TABLE_OUTPUTS = (".parquet", ".csv", ".jsonl")
DEFAULT_CHECKPOINT = "uq-checkpoint"
DEFAULT_REPORT = "uq-report"
LEAST_PROBABILITY = 1e-9  # stands for a logged zero, whose NLL would be infinite
TARGETS = ("target_error", "target_recall", "target_precision", "miss_cost")  # one at a time
DATA_OPTIONS = ("data", "test_data", "prior_data", "unlabelled")  # which may be repeated

INPUT, MODEL, REPORT, GATES = "Data", "Model", "Report", "Gates"
HEAD, GENERATION, RUNNING, MAIN = "Head", "Generation", "Running", "Options"
DECISIONS, ANSWERS = "Decisions", "Answers"


class Several(tuple[str, ...]):
    """The sources of a repeated --data, whose rows are joined."""


def option(default: Any, text: str, panel: str = MAIN, **rules: Any) -> Any:
    """`rules` may hold `metavar`, `argument`, and the limits `least`, `above` and `below`."""
    metadata = {"help": text, "panel": panel, **rules}
    if isinstance(default, list):
        return field(default_factory=list, metadata=metadata)
    return field(default=default, metadata=metadata)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")

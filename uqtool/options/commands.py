"""Every command's options, declared once for the command line, recipes and Python."""

from dataclasses import MISSING, dataclass
from typing import Any, ClassVar, Literal

from uqtool.options.groups import (
    AnswerOptions,
    DecisionOptions,
    FittingOptions,
    GenerationOptions,
    InputOptions,
    LabelOptions,
    LoggedOptions,
    MediaOptions,
    ModelOptions,
    Options,
    ReportOptions,
    RunOptions,
    ScoringOptions,
    json_option,
    overwrite_option,
)
from uqtool.options.heads import HeadName, HeadSettings
from uqtool.options.tasks import head_tasks
from uqtool.options.values import (
    DECISIONS,
    DEFAULT_CHECKPOINT,
    DEFAULT_REPORT,
    GATES,
    HEAD,
    INPUT,
    MODEL,
    REPORT,
    option,
)


def _checkpoint(text: str = "The checkpoint's folder.") -> Any:
    return option(DEFAULT_CHECKPOINT, text, argument=True)


def _classes(text: str) -> Any:
    return option([], f"A,B,C, or a file with one on each line. {text}", INPUT, metavar="NAMES")


@dataclass(frozen=True, kw_only=True)
class FitHeadOptions(HeadSettings, AnswerOptions, MediaOptions, LoggedOptions, FittingOptions):
    """Freeze MODEL, fit a Bayesian last layer, and write a checkpoint with its report.

    Example: uqtool fit-head timm/resnet18.a1_in1k --data cifar10
    """

    fits_head: ClassVar[bool] = True

    model: Any = option(
        None,
        "A Hub id, timm name, folder or checkpoint. Leave it out for a table.",
        argument=True,
    )
    head: HeadName = option(
        "vbll", "The kind of last layer. auto chooses by cross-validation.", HEAD
    )
    task: str | None = option(
        None,
        f"One of {', '.join(head_tasks())}. Default: guessed.",
        INPUT,
        metavar="NAME",
    )
    categorical_column: list[str] = option(
        [], "Read a table's column as categories. Repeatable.", INPUT, metavar="NAME"
    )
    require: list[str] = option(
        [],
        "Exit with 3 unless the fit's own report meets this, as in evaluate. Repeatable.",
        GATES,
        metavar="EXPR",
    )
    unlabelled: Any = option(
        None,
        "Unlabelled rows to learn from as well (semi-supervised). Repeatable.",
        INPUT,
        metavar="DATA",
    )
    classes: list[str] = _classes("Declares classes that have no labelled row yet.")
    no_own_head: bool = option(False, "Ignore the model's head even if its classes match.", MODEL)
    last_layer: bool = option(
        False, "Use only the last layer's features: quicker, but less robust to corruption.", MODEL
    )
    calibration_rows: int | None = option(
        None,
        "Hold out this many rows as a calibration set, for exact conformal coverage.",
        DECISIONS,
        least=1,
    )
    folds: int | None = option(
        None,
        "Report by K-fold cross-validation, and train on every row. For few labels.",
        INPUT,
        metavar="K",
        least=2,
        below=101,
    )
    learning_curve: bool = option(
        False, "Plot a learning curve, by refitting on subsets of the labels.", REPORT
    )
    suspects: str | None = option(
        None,
        "Write the training rows whose labels look wrong to this file.",
        REPORT,
        metavar="FILE",
    )

    @property
    def has_default_head(self) -> bool:
        return self.head == FitHeadOptions.head and self.head_settings() == HeadSettings()


@dataclass(frozen=True, kw_only=True)
class NvibOptions(GenerationOptions, AnswerOptions, MediaOptions, FittingOptions):
    """Fit an NVIB prior in MODEL's attention, and write a checkpoint with its report.

    Example: uqtool nvib-regularise google-t5/t5-small --data dialogsum
    """

    model: str = option(MISSING, "A Hub id, a timm name or a folder.", argument=True)
    task: str | None = option(
        None, "Any task but regression. Default: guessed.", INPUT, metavar="NAME"
    )
    prior_data: Any = option(
        None,
        "Inputs from MODEL's original domain. The fit preserves its predictions on them, which "
        "limits forgetting. The search estimates its prior from them.",
        "NVIB",
        metavar="DATA",
    )
    prior_rows: int = option(200, "The most rows of --prior-data to use.", "NVIB", least=2)
    tau_alpha: list[str] = option(
        [],
        "The offset of the prior's weight: lower gives it more attention. Skips the fit. "
        "Repeatable.",
        "NVIB",
        metavar="[GROUP=]NUMBER",
    )
    tau_sigma: list[str] = option(
        [],
        "Each token's standard deviation, relative to the prior's. Skips the fit. Repeatable.",
        "NVIB",
        metavar="[GROUP=]NUMBER",
    )
    search: bool = option(False, "Train nothing: search the taus, as the paper does.", "NVIB")
    trials: int | None = option(
        None, "How many settings the search tries. Implies --search. Default: 20.", "NVIB", least=1
    )
    search_rows: int = option(500, "The most labelled rows to fit or search on.", "NVIB", least=20)
    metric: Literal["nll", "accuracy", "rouge_l", "bleu", "perplexity"] | None = option(
        None,
        "The metric that the search optimises. Implies --search. Default: the task's own.",
        "NVIB",
    )
    no_quantised: bool = option(False, "Skip the bfloat16 and int8 baselines.", REPORT)

    @property
    def fit_method(self) -> Literal["given", "search", "gradient"]:
        if self.tau_alpha or self.tau_sigma:
            return "given"
        return "search" if self.search or self.trials or self.metric else "gradient"


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(
    GenerationOptions, AnswerOptions, MediaOptions, LoggedOptions, ScoringOptions
):
    """Score a checkpoint or a plain model, write a report, and apply gates.

    Example: uqtool evaluate --ood svhn --require 'ece<=0.05'
    """

    checkpoint: Any = option(
        DEFAULT_CHECKPOINT, "A checkpoint's folder, or a plain model.", argument=True
    )
    data: Any = option(
        None,
        "The test set. Without labels, it is checked for drift. Repeatable. Default: the "
        "checkpoint's own test set.",
    )
    task: str | None = option(
        None, "What to score a plain model on. Default: guessed.", INPUT, metavar="NAME"
    )
    classes: list[str] = _classes("Evaluates a plain model zero-shot.")
    out: str = option(DEFAULT_REPORT, "The report's folder.", metavar="FOLDER")
    require: list[str] = option(
        [],
        "Exit with 3 unless this holds, such as 'accuracy>=0.9'. Repeatable.",
        GATES,
        metavar="EXPR",
    )
    baseline: str | None = option(
        None,
        "Compare with this earlier report.json, and exit with 3 on a significant regression.",
        GATES,
        metavar="FILE",
    )
    junit: str | None = option(None, "Write the gates as JUnit XML.", GATES, metavar="FILE")
    markdown: str | None = option(None, "Write a summary in Markdown.", GATES, metavar="FILE")


@dataclass(frozen=True, kw_only=True)
class UpdateOptions(RunOptions, ReportOptions, LabelOptions):
    """Score newly labelled rows, then adapt the calibration, sets and thresholds to them.

    Example: uqtool update --data last-week.csv --overwrite
    """

    checkpoint: str = _checkpoint()
    data: Any = option(MISSING, "Labelled rows, like those to come. Repeatable.")
    out: str | None = option(
        None,
        "The new checkpoint's folder. With --overwrite and no --out, it updates in place.",
        metavar="FOLDER",
    )
    overwrite: bool = option(False, "Replace --out or, without one, the checkpoint itself.")
    batch_rows: int | None = option(
        None,
        "Replay the rows in time order, as a series of updates of about this many rows.",
        INPUT,
        least=10,
    )
    require: list[str] = option(
        [],
        "Exit with 3 unless these rows met this, as in evaluate. Repeatable.",
        GATES,
        metavar="EXPR",
    )

    @property
    def target(self) -> str:
        return self.out or self.checkpoint


@dataclass(frozen=True, kw_only=True)
class LoadOptions(RunOptions, GenerationOptions, DecisionOptions):
    checkpoint: str = _checkpoint("The checkpoint's folder or, with --classes, a plain model.")
    classes: list[str] = _classes("Predicts zero-shot with a plain model, uncalibrated.")


@dataclass(frozen=True, kw_only=True)
class PredictOptions(LoadOptions, InputOptions):
    """Write one row of predictions and uncertainty for each input row, in order.

    Example: uqtool predict --data new-photos/ --out predictions.parquet
    """

    data: Any = option(MISSING, "Rows to predict; they need no labels. Repeatable.")
    out: str = option(MISSING, "A .parquet, .csv or .jsonl file.", metavar="FILE")
    overwrite: bool = overwrite_option()
    skip_unreadable: bool = option(
        False, "Go on past unreadable rows, and say why in an `error` column.", INPUT
    )
    adapt: bool = option(
        False,
        "Correct for label shift: adapt to this batch's class proportions, if only they changed.",
        DECISIONS,
    )
    keep_column: list[str] = option(
        [], "Copy this input column to the output. Repeatable.", INPUT, metavar="NAME"
    )
    json: bool = json_option()


@dataclass(frozen=True, kw_only=True)
class ServeOptions(LoadOptions):
    """Serve a checkpoint over HTTP, with the same answers as predict.

    Example: uqtool serve uq-checkpoint --port 8000
    """

    host: str = option(
        "127.0.0.1", "The address to listen on. Any but loopback needs a secret in $UQTOOL_TOKEN."
    )
    port: int = option(8000, "The port; 0 takes a free one.", least=0, below=2**16)
    max_queue: int = option(128, "The most requests that may wait; more get 503.", least=1)
    max_request_mb: int = option(16, "The largest request; a larger one gets 413.", least=1)


@dataclass(frozen=True, kw_only=True)
class SelectOptions(RunOptions, ModelOptions, InputOptions):
    """Choose the rows most worth labelling, and write them to a file to fill in.

    Example: uqtool select timm/resnet18.a1_in1k --data photos/ --out round1.csv
    """

    model: str | None = option(
        None,
        "A model for the first round, and then the last checkpoint. Without one, columns are the "
        "features.",
        argument=True,
    )
    data: Any = option(MISSING, "The pool of unlabelled rows. Repeatable.")
    out: str = option(MISSING, "A .csv, .jsonl or .parquet file.", metavar="FILE")
    rows: int = option(100, "How many to label; a fifth are drawn at random.", least=1, below=5001)
    classes: list[str] = _classes("A plain model then suggests a class for each row.")
    ignore_column: list[str] = option([], "Leave a column out. Repeatable.", INPUT, metavar="NAME")
    overwrite: bool = option(False, "Replace --out, if none of its rows has a label.")
    json: bool = json_option()


@dataclass(frozen=True, kw_only=True)
class InspectOptions(RunOptions, ModelOptions):
    """Show a model's or a checkpoint's features, preprocessing and labels, and what applies.

    Example: uqtool inspect facebook/dinov2-small
    """

    model: str = _checkpoint("A model or a checkpoint.")
    json: bool = json_option()


@dataclass(frozen=True, kw_only=True)
class ExportOptions(Options):
    """Write the backbone and the head as one ONNX graph, checked against predict.

    Example: uqtool export --out model.onnx
    """

    checkpoint: str = _checkpoint()
    out: str = option(MISSING, "The .onnx file.", metavar="FILE")
    overwrite: bool = overwrite_option()
    trust_remote_code: bool = option(False, "Run the model's own Python code.")
    allow_pickle: bool = option(False, "Load pickled weights, which can run code.")
    quiet: bool = option(False, "Show no progress, only warnings.")
    json: bool = json_option()


@dataclass(frozen=True, kw_only=True)
class CacheOptions(Options):
    """Show the cached features, or clear them. $UQTOOL_CACHE moves the cache.

    Example: uqtool cache --clear
    """

    clear: bool = option(False, "Delete the cached features.")
    json: bool = json_option()


COMMANDS: dict[str, type] = {
    "fit-head": FitHeadOptions,
    "nvib-regularise": NvibOptions,
    "evaluate": EvaluateOptions,
    "predict": PredictOptions,
    "serve": ServeOptions,
    "update": UpdateOptions,
    "select": SelectOptions,
    "inspect": InspectOptions,
    "export": ExportOptions,
    "cache": CacheOptions,
}

"""Every command's options, declared once for the command line, recipes and Python."""

from dataclasses import MISSING, dataclass
from typing import Any, Literal

from uqtool.options.declare import (
    ANSWERS,
    DECISIONS,
    GATES,
    GENERATION,
    HEAD,
    INPUT,
    MODEL,
    REPORT,
    RUNNING,
    option,
)
from uqtool.options.heads import HeadName, HeadSettings
from uqtool.options.values import (
    DEFAULT_CHECKPOINT,
    DEFAULT_REPORT,
    Decimal,
    Dtype,
    Grade,
    OodScore,
    Pooling,
    TextTask,
)


def _checkpoint(text: str = "The checkpoint's folder.") -> Any:
    return option(DEFAULT_CHECKPOINT, text, argument=True)


def _overwrite() -> Any:
    return option(False, "Replace --out if it exists.")


def _json() -> Any:
    return option(False, "Print strict JSON on stdout, and nothing else.", RUNNING)


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    device: str = option("auto", "auto, cpu, cuda or cuda:N.", RUNNING)
    dtype: Dtype = option("float32", "The backbone's precision.", RUNNING)
    batch_size: int | None = option(None, "Rows in a batch; else by device.", RUNNING, least=1)
    compile: bool = option(False, "Compile the backbone's blocks; for long runs.", RUNNING)
    trust_remote_code: bool = option(False, "Run the model's own Python code.", RUNNING)
    allow_pickle: bool = option(False, "Load pickled weights, which can run code.", RUNNING)
    quiet: bool = option(False, "Show no progress or guesses, only warnings.", RUNNING)


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    input_column: list[str] = option([], "A column of inputs. Repeatable.", metavar="NAME")
    max_rows: int | None = option(
        None, "Use a seeded, stratified sample of each split, this large.", INPUT, least=1
    )
    encoding: str | None = option(None, "Of text files that are not UTF-8.", INPUT, metavar="NAME")
    decimal: Decimal | None = option(None, "The decimal mark, where it is ambiguous.", INPUT)
    seed: int = option(0, "Seeds samples, splits, fits and intervals.", INPUT, least=0, below=2**32)


@dataclass(frozen=True, kw_only=True)
class LabelOptions(InputOptions):
    label_column: list[str] = option(
        [], "The column of labels, tags or references. Repeatable.", metavar="NAME"
    )
    label_map: list[str] = option(
        [], "Read a label as another class. Repeatable.", INPUT, metavar="LABEL=CLASS"
    )
    labels: str | None = option(
        None, "A file with one label for each row of --data.", INPUT, metavar="FILE"
    )
    ood_label: str | None = option(
        None, "Set rows with this label aside as an OOD set.", INPUT, metavar="LABEL"
    )
    split_by: list[str] = option(
        [],
        "Keep rows of one patient, customer or document together; else by a recurring id. "
        "none takes every row for independent. Repeatable.",
        INPUT,
        metavar="COLUMN",
    )


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    revision: str | None = option(
        None,
        "A Hub model's branch, tag or commit; for a local adapter, its base's.",
        MODEL,
        metavar="NAME",
    )
    image_size: int | None = option(
        None, "Pixels a side; else the model's own.", MODEL, least=1, below=4097
    )
    max_length: int | None = option(None, "Tokens to read; else the model's own.", MODEL, least=1)
    pooling: Pooling | None = option(None, "Pool the tokens, and ignore the model's head.", MODEL)
    weights: str | None = option(
        None, "A file of weights for the timm architecture MODEL.", MODEL, metavar="FILE"
    )


@dataclass(frozen=True, kw_only=True)
class DecisionOptions:
    coverage: float | None = option(
        None,
        "The share of rows that sets and intervals must cover; else the checkpoint's, or 0.9.",
        DECISIONS,
        above=0,
        below=1,
    )
    target_error: float | None = option(
        None, "Abstain so that answered rows err at most this often.", above=0, below=1
    )
    coverage_by: str | None = option(
        None,
        "Promise the coverage for each class, or for each value of a column.",
        DECISIONS,
        metavar="class|COLUMN",
    )
    positive: str | None = option(
        None, "The class to find; else 1, yes, or the rarer of two.", DECISIONS, metavar="LABEL"
    )
    target_recall: float | None = option(
        None, "Call rows positive so as to find this share of them.", DECISIONS, above=0, below=1
    )
    target_precision: float | None = option(
        None, "Call rows positive so that this share of those are.", DECISIONS, above=0, below=1
    )
    miss_cost: float | None = option(
        None, "What a missed positive costs, if a false alarm costs 1.", DECISIONS, above=0
    )
    ood_score: OodScore | None = option(
        None, "The outlier score; else the checkpoint's, or combined.", DECISIONS, metavar="NAME"
    )


@dataclass(frozen=True, kw_only=True)
class ReportOptions(DecisionOptions):
    ood: list[Any] = option([], "Outliers to detect. Repeatable.", metavar="[NAME=]DATA")
    shift: list[Any] = option(
        [], "Labelled data from another domain. Repeatable.", REPORT, metavar="[NAME=]DATA"
    )
    group_column: str | None = option(
        None, "Give the metrics for each value of this column.", REPORT, metavar="NAME"
    )
    corrupt: bool = option(False, "Score images or texts under graded corruptions.", REPORT)
    fgsm: list[str] = option(
        [], "Attack images by these many pixel levels of 255: 1 2 4.", REPORT, metavar="EPS..."
    )
    stress_rows: int = option(500, "Test rows for --corrupt and --fgsm.", REPORT, least=1)
    no_examples: bool = option(False, "Leave images, texts and rows out of the page.", REPORT)
    json: bool = _json()


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    prefix: str | None = option(None, "Goes before each text; else the model's own.", GENERATION)
    num_beams: int | None = option(None, "1 is greedy; else the model's own.", GENERATION, least=1)
    max_new_tokens: int | None = option(None, "The longest output.", GENERATION, least=1)
    min_new_tokens: int | None = option(None, "The shortest output.", GENERATION, least=0)


@dataclass(frozen=True, kw_only=True)
class AnswerOptions:
    prompt: str | None = option(
        None,
        "A template over columns, such as 'Q: {question}\\nA:'; else the chat template.",
        ANSWERS,
        metavar="TEXT",
    )
    answer_column: str | None = option(
        None, "Judge these answers, and generate none.", ANSWERS, metavar="NAME"
    )
    grade: Grade | None = option(
        None, "How an answer must match a reference; else contains.", ANSWERS
    )
    max_new_tokens: int | None = option(
        None, "The longest answer; else 32.", ANSWERS, least=1, below=4097
    )


@dataclass(frozen=True, kw_only=True)
class LoggedOptions:
    probability_column: list[str] = option(
        [],
        "A model's logged probabilities, in place of MODEL: a column for each class, a pattern "
        "such as 'p_*', one column of lists, or one column for two classes. Repeatable.",
        INPUT,
        metavar="NAME",
    )
    logit_column: list[str] = option([], "The same for logits. Repeatable.", INPUT, metavar="NAME")
    prediction_column: list[str] = option(
        [], "A regressor's logged predictions. Repeatable.", INPUT, metavar="NAME"
    )


@dataclass(frozen=True, kw_only=True)
class ScoringOptions(RunOptions, ReportOptions, ModelOptions, LabelOptions):
    """What every command that writes a report takes."""


@dataclass(frozen=True, kw_only=True)
class FittingOptions(ScoringOptions):
    data: Any = option(
        MISSING, "Labelled rows: a file, a folder, a Hub id or a short name. Repeatable."
    )
    test_data: Any = option(
        None, "Rows to report on; else a split of --data.", INPUT, metavar="DATA"
    )
    time_column: str | None = option(
        None,
        "Test on the latest rows, and validate on later rows than are fitted.",
        INPUT,
        metavar="COLUMN",
    )
    out: str = option(DEFAULT_CHECKPOINT, "The checkpoint's folder.", metavar="FOLDER")
    overwrite: bool = _overwrite()
    bundle: bool = option(False, "Copy the backbone in, for machines with no Hub.", MODEL)


@dataclass(frozen=True, kw_only=True)
class FitHeadOptions(HeadSettings, AnswerOptions, LoggedOptions, FittingOptions):
    """Freeze MODEL, fit a Bayesian last layer, and write a checkpoint with its report.

    Most fits need only MODEL, --data and the options in the first box.

    Example: uqtool fit-head timm/resnet18.a1_in1k --data cifar10
    """

    model: Any = option(
        None,
        "A Hub id, a timm name, a folder or a checkpoint. Without one, columns are the features.",
        argument=True,
    )
    head: HeadName = option("vbll", "The last layer; auto picks on held-out rows.", HEAD)
    task: str | None = option(
        None,
        "classification, regression, multi-label, tokens or answer; else guessed.",
        INPUT,
        metavar="NAME",
    )
    categorical_column: list[str] = option(
        [], "Read a table's column as categories. Repeatable.", INPUT, metavar="NAME"
    )
    ignore_column: list[str] = option([], "Leave a column out. Repeatable.", INPUT, metavar="NAME")
    no_own_head: bool = option(False, "Ignore the model's head even if its classes match.", MODEL)
    last_layer: bool = option(False, "Read the last layer alone, with one temperature.", MODEL)
    calibration_rows: int | None = option(
        None, "Keep these many rows from the fit, for exact conformal coverage.", DECISIONS, least=1
    )
    folds: int | None = option(
        None,
        "For few labels: report on every row out of fold, and fit on them all.",
        INPUT,
        metavar="K",
        least=2,
        below=101,
    )
    learning_curve: bool = option(False, "Refit on growing subsets of the labels.", REPORT)
    suspects: str | None = option(
        None, "Write the fitting rows whose labels look wrong.", REPORT, metavar="FILE"
    )


@dataclass(frozen=True, kw_only=True)
class NvibOptions(GenerationOptions, FittingOptions):
    """Fit an NVIB prior in MODEL's attention, and write a checkpoint with its report.

    Example: uqtool nvib-regularise google-t5/t5-small --data dialogsum
    """

    model: str = option(MISSING, "A Hub id, a timm name or a folder.", argument=True)
    task: Literal["classification", TextTask] | None = option(
        None, "Guessed from the model and the columns if left out.", INPUT
    )
    prior_data: Any = option(
        None,
        "Inputs like those MODEL was trained on. The fit keeps its predictions for them, and the "
        "search takes its prior from them.",
        "NVIB",
        metavar="DATA",
    )
    prior_rows: int = option(200, "The most rows of --prior-data to use.", "NVIB", least=2)
    tau_alpha: list[str] = option(
        [],
        "Lower gives the prior more attention. Skips the fit. Repeatable.",
        "NVIB",
        metavar="[GROUP=]NUMBER",
    )
    tau_sigma: list[str] = option(
        [],
        "Token noise, as a share of the prior's. Skips the fit. Repeatable.",
        "NVIB",
        metavar="[GROUP=]NUMBER",
    )
    search: bool = option(False, "Train nothing: search the taus, as the paper does.", "NVIB")
    trials: int | None = option(
        None, "Settings for the search to try; else 20. Implies --search.", "NVIB", least=1
    )
    search_rows: int = option(500, "The most labelled rows to fit or search on.", "NVIB", least=20)
    metric: Literal["nll", "accuracy", "rouge_l", "bleu", "perplexity"] | None = option(
        None, "What the search improves; else the task's own metric. Implies --search.", "NVIB"
    )
    no_quantised: bool = option(False, "Skip the bfloat16 and int8 baselines.", REPORT)

    @property
    def way(self) -> Literal["given", "search", "gradient"]:
        if self.tau_alpha or self.tau_sigma:
            return "given"
        return "search" if self.search or self.trials or self.metric else "gradient"


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(GenerationOptions, LoggedOptions, ScoringOptions):
    """Score a checkpoint or a plain model, write a report, and apply gates.

    Example: uqtool evaluate --ood svhn --require 'ece<=0.05'
    """

    checkpoint: Any = option(
        DEFAULT_CHECKPOINT, "A checkpoint's folder, or a plain model.", argument=True
    )
    data: Any = option(
        None, "Rows, with labels or none; else the checkpoint's own test rows. Repeatable."
    )
    out: str = option(DEFAULT_REPORT, "The report's folder.", metavar="FOLDER")
    require: list[str] = option(
        [], "A gate such as 'ood.svhn.auroc>=0.9'. Repeatable.", GATES, metavar="EXPR"
    )
    baseline: str | None = option(
        None, "Fail on a significant regression from this report.json.", GATES, metavar="FILE"
    )
    junit: str | None = option(None, "Write the gates as JUnit XML.", GATES, metavar="FILE")
    markdown: str | None = option(None, "Write a summary in Markdown.", GATES, metavar="FILE")


@dataclass(frozen=True, kw_only=True)
class LoadOptions(RunOptions, GenerationOptions, DecisionOptions):
    checkpoint: str = _checkpoint()


@dataclass(frozen=True, kw_only=True)
class PredictOptions(LoadOptions, InputOptions):
    """Write one row of predictions and uncertainty for each input row, in order.

    Example: uqtool predict --data new-photos/ --out predictions.parquet
    """

    data: Any = option(MISSING, "Rows to predict; they need no labels. Repeatable.")
    out: str = option(MISSING, "A .parquet, .csv or .jsonl file.", metavar="FILE")
    overwrite: bool = _overwrite()
    skip_unreadable: bool = option(
        False, "Mark a row that cannot be read in the column error, and go on.", INPUT
    )
    adapt: bool = option(
        False, "Follow this batch's class mix, if nothing else changed.", DECISIONS
    )
    keep_column: list[str] = option([], "Copy a column. Repeatable.", INPUT, metavar="NAME")
    json: bool = _json()


@dataclass(frozen=True, kw_only=True)
class InspectOptions(RunOptions, ModelOptions):
    """Show a model's or a checkpoint's features, preprocessing and labels, and what applies.

    Example: uqtool inspect facebook/dinov2-small
    """

    model: str = _checkpoint("A model or a checkpoint.")
    json: bool = _json()


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """Write the backbone and the head as one ONNX graph, checked against predict.

    Example: uqtool export --out model.onnx
    """

    checkpoint: str = _checkpoint()
    out: str = option(MISSING, "The .onnx file.", metavar="FILE")
    overwrite: bool = _overwrite()
    trust_remote_code: bool = option(False, "Run the model's own Python code.")
    allow_pickle: bool = option(False, "Load pickled weights, which can run code.")
    quiet: bool = option(False, "Show no progress, only warnings.")
    json: bool = _json()


@dataclass(frozen=True, kw_only=True)
class CacheOptions:
    """Show the cached features, or clear them. $UQTOOL_CACHE moves the cache.

    Example: uqtool cache --clear
    """

    clear: bool = option(False, "Delete the cached features and finished trials.")
    json: bool = _json()


COMMANDS: dict[str, type] = {
    "fit-head": FitHeadOptions,
    "nvib-regularise": NvibOptions,
    "evaluate": EvaluateOptions,
    "predict": PredictOptions,
    "inspect": InspectOptions,
    "export": ExportOptions,
    "cache": CacheOptions,
}

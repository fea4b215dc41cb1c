"""The groups of options that several commands share."""

from collections.abc import Sequence
from dataclasses import MISSING, dataclass
from typing import Any, ClassVar

from uqtool.options.values import (
    ANSWERS,
    DECISIONS,
    DEFAULT_CHECKPOINT,
    GENERATION,
    INPUT,
    MODEL,
    REPORT,
    RUNNING,
    BoxFormat,
    Decimal,
    Dtype,
    Grade,
    OodScore,
    Pooling,
    option,
)


def overwrite_option() -> Any:
    return option(False, "Replace --out if it exists.")


def json_option() -> Any:
    return option(False, "Print strict JSON on stdout, and nothing else.", RUNNING)


class Options:
    """What shared code reads where a command does not have the option."""

    fits_head: ClassVar[bool] = False
    task: str | None = None
    test_data: Any = None
    time_column: str | None = None
    categorical_column: Sequence[str] = ()
    classes: Sequence[str] = ()
    folds: int | None = None
    calibration_rows: int | None = None
    no_own_head: bool = False
    bundle: bool = False
    logprobs_column: str | None = None
    quiet: bool = False
    json: bool = False
    device: str = "cpu"


@dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    device: str = option("auto", "auto, cpu, cuda or cuda:N.", RUNNING)
    dtype: Dtype | None = option(
        None, "The backbone's precision. Default: the checkpoint's, or float32.", RUNNING
    )
    batch_size: int | None = option(
        None, "The batch size. Default: chosen for the device.", RUNNING, least=1
    )
    compile: bool = option(
        False, "Use torch.compile on the backbone, which pays off in long runs.", RUNNING
    )
    trust_remote_code: bool = option(False, "Run the model's own Python code.", RUNNING)
    allow_pickle: bool = option(False, "Load pickled weights, which can run code.", RUNNING)
    quiet: bool = option(False, "Show no progress or guesses, only warnings.", RUNNING)


@dataclass(frozen=True, kw_only=True)
class InputOptions(Options):
    input_column: list[str] = option([], "A column of inputs. Repeatable.", metavar="NAME")
    max_rows: int | None = option(
        None, "Use a stratified random sample of this many rows from each split.", INPUT, least=1
    )
    encoding: str | None = option(
        None, "The encoding of text files that are not UTF-8.", INPUT, metavar="NAME"
    )
    decimal: Decimal | None = option(None, "The decimal mark, where it is ambiguous.", INPUT)
    seed: int = option(
        0, "The random seed of samples, splits, fits and intervals.", INPUT, least=0, below=2**32
    )


@dataclass(frozen=True, kw_only=True)
class LabelOptions(InputOptions):
    label_column: list[str] = option(
        [], "The column of labels or references. Repeatable.", metavar="NAME"
    )
    ignore_column: list[str] = option([], "Leave a column out. Repeatable.", INPUT, metavar="NAME")
    label_map: list[str] = option(
        [], "Read a label as another class. Repeatable.", INPUT, metavar="LABEL=CLASS"
    )
    labels: str | None = option(
        None, "A file with one label for each row of --data.", INPUT, metavar="FILE"
    )
    ood_label: str | None = option(
        None,
        "Treat rows with this label as an out-of-distribution test set.",
        INPUT,
        metavar="LABEL",
    )
    split_by: list[str] = option(
        [],
        "Keep rows that share this column's value, such as a patient's id, in one split. `none` "
        "treats all rows as independent. Repeatable. Default: a recurring id, if any.",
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
        None,
        "The side of an input image, in pixels. Default: the model's.",
        MODEL,
        least=1,
        below=4097,
    )
    max_length: int | None = option(
        None, "Truncate texts to this many tokens. Default: the model's limit.", MODEL, least=1
    )
    pooling: Pooling | None = option(
        None, "Pool the token embeddings this way, and ignore the model's head.", MODEL
    )
    weights: str | None = option(
        None, "A file of weights for the timm architecture MODEL.", MODEL, metavar="FILE"
    )


@dataclass(frozen=True, kw_only=True)
class DecisionOptions:
    coverage: float | None = option(
        None,
        "How often prediction sets and intervals must hold the truth. Default: the checkpoint's, "
        "or 0.9 (boxes: 0.8).",
        DECISIONS,
        above=0,
        below=1,
    )
    target_error: float | None = option(
        None,
        "Abstain on unsure rows, so that the rest have at most this error rate.",
        above=0,
        below=1,
    )
    coverage_by: str | None = option(
        None,
        "Guarantee the coverage separately for each class, or each value of a column.",
        DECISIONS,
        metavar="class|COLUMN",
    )
    positive: str | None = option(
        None,
        "The positive class. Default: 1, yes, or the rarer of two.",
        DECISIONS,
        metavar="LABEL",
    )
    target_recall: float | None = option(
        None, "Choose the threshold that gives at least this recall.", DECISIONS, above=0, below=1
    )
    target_precision: float | None = option(
        None,
        "Choose the threshold that gives at least this precision.",
        DECISIONS,
        above=0,
        below=1,
    )
    miss_cost: float | None = option(
        None,
        "Choose the threshold by cost: that of a false negative, if a false positive costs 1.",
        DECISIONS,
        above=0,
    )
    ood_score: OodScore | None = option(
        None,
        "The out-of-distribution score. Default: the checkpoint's, or combined.",
        DECISIONS,
        metavar="NAME",
    )


@dataclass(frozen=True, kw_only=True)
class ReportOptions(DecisionOptions):
    ood: list[Any] = option(
        [],
        "Out-of-distribution rows, to measure how well they are flagged. Repeatable.",
        metavar="[NAME=]DATA",
    )
    shift: list[Any] = option(
        [], "A labelled test set from another domain. Repeatable.", REPORT, metavar="[NAME=]DATA"
    )
    group_column: str | None = option(
        None, "Give the metrics for each value of this column.", REPORT, metavar="NAME"
    )
    corrupt: bool = option(False, "Score images or texts under graded corruptions.", REPORT)
    fgsm: list[str] = option(
        [],
        "Test images under FGSM attacks of these sizes, in pixel levels of 255: 1 2 4.",
        REPORT,
        metavar="EPS...",
    )
    stress_rows: int = option(500, "Test rows for --corrupt and --fgsm.", REPORT, least=1)
    examples: bool = option(
        False, "Show rows' images, texts and cells in the page; else only their lines.", REPORT
    )
    no_examples: bool = option(False, "List no rows in the page, not even by line.", REPORT)
    json: bool = json_option()


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    prefix: str | None = option(
        None, "Text to put before each input. Default: the model's.", GENERATION
    )
    num_beams: int | None = option(
        None, "The beam width; 1 is greedy. Default: the model's.", GENERATION, least=1
    )
    max_new_tokens: int | None = option(None, "The most tokens to generate.", GENERATION, least=1)
    min_new_tokens: int | None = option(None, "The fewest tokens to generate.", GENERATION, least=0)


@dataclass(frozen=True, kw_only=True)
class AnswerOptions:
    prompt: str | None = option(
        None,
        "A template over columns, such as 'Q: {question}\\nA:'. Default: the chat template.",
        ANSWERS,
        metavar="TEXT",
    )
    answer_column: str | None = option(
        None,
        "Score the answers in this column, instead of generating them.",
        ANSWERS,
        metavar="NAME",
    )
    logprobs_column: str | None = option(
        None, "An API's token log-probabilities, in place of MODEL.", ANSWERS, metavar="NAME"
    )
    grade: Grade | None = option(
        None, "How an answer must match a reference. Default: contains.", ANSWERS
    )
    max_new_tokens: int | None = option(
        None,
        "The longest answer. Default: 32, or up to 128 in a chat template.",
        ANSWERS,
        least=1,
        below=4097,
    )


@dataclass(frozen=True, kw_only=True)
class MediaOptions:
    box_format: BoxFormat | None = option(
        None, "The format of bounding boxes, where it is ambiguous.", INPUT
    )
    language: str | None = option(
        None, "The speech's language code, for a multilingual model.", INPUT, metavar="CODE"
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
    data: Any = option(MISSING, "Labelled rows: a file, folder or Hub id. Repeatable.")
    test_data: Any = option(
        None, "The test set. Default: a split of --data.", INPUT, metavar="DATA"
    )
    time_column: str | None = option(
        None,
        "Split by this column's dates: train on earlier rows, and test on the latest.",
        INPUT,
        metavar="COLUMN",
    )
    out: str = option(DEFAULT_CHECKPOINT, "The checkpoint's folder.", metavar="FOLDER")
    overwrite: bool = overwrite_option()
    bundle: bool = option(False, "Copy the backbone into the checkpoint, for offline use.", MODEL)

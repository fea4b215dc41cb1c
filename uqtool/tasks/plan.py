"""Everything that a report will score, read and checked before any slow work."""

from dataclasses import dataclass
from fractions import Fraction

from uqtool.data.corruptions import CORRUPTIONS
from uqtool.data.relations import Grouping
from uqtool.data.rows import Rows, read_segments
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.messages import warn
from uqtool.metrics.estimates import Array
from uqtool.options.groups import ScoringOptions
from uqtool.tasks.reader import RowReader

FAINTEST_ATTACK = 0.2  # pixel levels; below it, the user probably meant a share of the range


@dataclass(frozen=True, kw_only=True)
class Plan:
    test: Rows
    grouping: Grouping
    ood: dict[str, Rows]
    shift: dict[str, Rows]
    segments: Array | None  # each test row's value of --group-column
    fgsm: list[float]  # in pixel levels of 255


def make_plan(
    reader: RowReader,
    options: ScoringOptions,
    test: Rows,
    grouping: Grouping,
    set_aside: dict[str, Table],
    coverage_by: str | None,
) -> Plan:
    """`set_aside` holds the outliers of --ood-label, under that label."""
    modality = reader.schema.modality
    if options.corrupt and modality not in CORRUPTIONS:
        raise InputError(f"--corrupt is for images and texts, not {modality} inputs. Leave it out.")
    if options.fgsm and modality != "image":
        raise InputError(f"--fgsm is for image models, not {modality} inputs. Leave it out.")
    ood = reader.named_sets(options.ood, "--ood")
    for name, table in set_aside.items():
        ood.setdefault(name, reader.unlabelled(name, table).sample(options.max_rows, options.seed))
    column = options.group_column or (coverage_by if coverage_by != "class" else None)
    plan = Plan(
        test=test,
        grouping=grouping,
        ood=ood,
        shift=reader.named_sets(options.shift, "--shift"),
        segments=read_segments(test.tables, column, "--group-column") if column else None,
        fgsm=sorted({_pixel_levels(each) for given in options.fgsm for each in given.split()}),
    )
    for rows in (test, *plan.ood.values(), *plan.shift.values()):
        _ = rows.inputs.digests  # reads every file, so that a missing one is named now
    return plan


def _pixel_levels(given: str) -> float:
    try:
        levels = float(Fraction(given) * 255) if "/" in given else float(given)
    except (ValueError, ZeroDivisionError):
        levels = 0.0
    if not 0 < levels <= 255:
        raise InputError(
            f"--fgsm {given} must be pixel levels, above 0 and up to 255: 2, or 2/255."
        )
    if levels < FAINTEST_ATTACK:
        warn(
            f"--fgsm {given} is in pixel levels of 255, so it is very faint. For that share of "
            f"the whole range, pass --fgsm {255 * levels:g}."
        )
    return levels

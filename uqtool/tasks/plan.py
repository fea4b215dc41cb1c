"""Everything that a report will score, read and checked before any slow work."""

from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from uqtool.data.corruptions import CORRUPTIONS
from uqtool.data.overlap import Seen
from uqtool.data.relations import Grouping
from uqtool.data.rows import Rows, read_segments
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.messages import warn
from uqtool.metrics.estimates import Array
from uqtool.options.groups import ScoringOptions
from uqtool.sampling import FEWEST_SHARING_ROWS, Positions
from uqtool.tasks.reader import RowReader

RARE_VALUES = "(rare values)"
FAINTEST_ATTACK = 0.2  # pixel levels; below it, the user probably meant a share of the range


@dataclass(frozen=True, kw_only=True)
class Plan:
    test: Rows
    grouping: Grouping
    ood: dict[str, Rows]
    shift: dict[str, Rows]
    segments: Array | None  # each test row's value of --group-column
    fgsm: list[float]  # in pixel levels of 255
    is_own_split: bool = False  # uqtool set the test rows apart, from one table or in folds
    is_batch: bool = False  # the test rows lack the labels that the task has
    left_out: int = 0  # test rows that were fitted on, or are related to one that was

    def testing_on(self, positions: Positions) -> "Plan":
        segments = None if self.segments is None else self.segments[positions]
        return replace(self, test=self.test.take(positions), segments=segments)

    def leaving_out(self, kept: Positions) -> "Plan":
        """Return the plan on the `kept` test rows, with the others counted as left out."""
        count = len(self.test) - len(kept)
        return replace(self.testing_on(kept), left_out=self.left_out + count) if count else self

    def without(self, seen: Seen, *, in_test: bool) -> "Plan":
        """Leave out whatever was fitted on. Outliers, and rows to be predicted, may be related."""
        by_group = self.grouping.finds_copies

        def unseen(sets: dict[str, Rows], by_group: bool) -> dict[str, Rows]:
            kept = {name: seen.unseen(rows, by_group=by_group) for name, rows in sets.items()}
            return {n: x if len(kept[n]) == len(x) else x.take(kept[n]) for n, x in sets.items()}

        plan = replace(self, ood=unseen(self.ood, False), shift=unseen(self.shift, by_group))
        if not in_test:
            return plan
        return plan.leaving_out(seen.unseen(self.test, by_group=by_group and not self.is_batch))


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
        segments=_segments(test, column) if column else None,
        is_batch=test.targets is None and bool(reader.task.schema.columns),
        fgsm=sorted({_pixel_levels(each) for given in options.fgsm for each in given.split()}),
    )
    for rows in (test, *plan.ood.values(), *plan.shift.values()):
        _ = rows.inputs.digests  # reads every file, so that a missing one is named now
    return plan


def _segments(rows: Rows, column: str) -> Array:
    """A value that few rows share would name those rows in the report."""
    values = read_segments(rows.tables, column, "--group-column")
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.where(counts[inverse] < FEWEST_SHARING_ROWS, RARE_VALUES, values)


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

"""The checks on a split that need the features: copies, near-copies and giveaway columns."""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from uqtool.data.copies import Found, find_groups
from uqtool.data.leaks import warn_of_giveaways
from uqtool.data.near_copies import MOST_ROWS
from uqtool.data.relations import relations_of, why_not_split_by, with_relations
from uqtool.data.rows import Rows
from uqtool.data.sentinels import check_sentinels
from uqtool.data.splits import split_table
from uqtool.fitting.setup import Setup
from uqtool.messages import collecting, note, retract, warn
from uqtool.models.structured import comparable_features

NOTABLE_SHARE = 0.05  # of the test rows
FEW_TEST_GROUPS = 10


def keep_related_together(setup: Setup) -> Setup:
    """Group the rows that repeat one another and, if uqtool made the split, make it again."""
    for rows in (setup.fitting, setup.plan.test)[: 1 + setup.splits.is_made]:
        check_sentinels(rows, setup.reader.schema, setup.task.labels)
    if setup.layout.grouping.finds_copies:
        setup = _with_copies_grouped(setup)
    with collecting() as said:
        warn_of_giveaways(setup.fitting, setup.reader.schema, classes=setup.classifies)
    test = setup.plan.test
    count = len(test if test.relations.groups is None else np.unique(test.relations.groups))
    if count < min(FEW_TEST_GROUPS, len(test)):
        fix = ", or pass --folds" if setup.splits.is_made else ""
        warn(
            f"The test rows come from only {count} of the groups of related rows, so the figures "
            f"say little of other groups. Give rows of more groups{fix}."
        )
    return replace(setup, warnings=said.warnings)


def _with_copies_grouped(setup: Setup) -> Setup:
    fitting, test, splits = setup.fitting, setup.plan.test, setup.splits
    parts = [fitting, test] if splits.test else [fitting]
    with collecting() as said:
        features = [] if setup.generation else comparable_features(setup.source, parts)
    found = find_groups(parts, features, tabular=setup.tabular, classes=setup.classifies)
    if not found.near_are_grouped:
        warn(
            f"About {found.near_share:.0%} of the rows have a near-copy, and past {MOST_ROWS:,} "
            "rows those are not grouped, so the figures may be optimistic. Name what they share "
            "with --split-by."
        )
        found = found._replace(near_share=0.0)
    if found.groups is None or not (found.copies or found.near_share):
        return setup
    relations = replace(
        relations_of([t for part in parts for t in part.tables]), groups=found.groups
    )
    if obstacle := why_not_split_by(relations):
        warn(
            f"{_described(found)}, but they are not kept together, as {obstacle}. If new rows will "
            "not repeat them, the figures are optimistic (--split-by)."
        )
        return setup
    note(
        f"{_described(found)}, so the rows are kept in {found.groups.max() + 1} groups (--split-by "
        "names a column instead, or none)."
    )

    ours, theirs = np.split(found.groups, [len(fitting)])
    fitting = fitting.grouped(ours)
    test = test.grouped(theirs if splits.test else ours)
    if splits.is_made and np.isin(theirs, ours).any():
        retract(setup.said)
        retract(said)
        (kept,), (scored,) = fitting.tables, test.tables
        order = np.concatenate([kept.rows, scored.rows]).argsort()
        whole = replace(kept, rows=np.concatenate([kept.rows, scored.rows])[order])
        (whole,) = with_relations([whole], relations.take(order))
        strata = partial(setup.task.table_strata, setup.layout)
        return setup.divided(split_table(splits, whole, strata, len(test), setup.options.seed))
    if splits.test and found.near_share:
        _warn_of_near_copies(setup, test, np.isin(theirs, ours))
    return replace(setup, fitting=fitting, plan=replace(setup.plan, test=test))


def _described(found: Found) -> str:
    kinds = [f"{found.copies} rows repeat another's input"] * bool(found.copies)
    kinds += [f"about {found.near_share:.0%} of the rows have a near-copy"] * bool(found.near_share)
    return " and ".join(kinds).capitalize()


def _warn_of_near_copies(setup: Setup, test: Rows, is_related: NDArray[np.bool_]) -> None:
    """Exact copies and named groups are left to the check that every scored set gets."""
    share = (is_related & ~np.logical_or(*setup.seen.matches(test))).mean()
    if share >= NOTABLE_SHARE:
        warn(
            f"About {share:.0%} of the test rows are near-copies of fitting rows, so the figures "
            "are optimistic. Give all the rows as one file, which is then split by group."
        )

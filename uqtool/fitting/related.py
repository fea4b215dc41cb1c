"""The checks on a split that need the features: copies, near-copies and giveaway columns."""

from dataclasses import replace

import numpy as np

from uqtool.data.copies import Found, find_groups
from uqtool.data.leaks import warn_of_giveaways
from uqtool.data.near_copies import MOST_ROWS
from uqtool.data.relations import why_not_split_by
from uqtool.data.sentinels import check_sentinels
from uqtool.errors import InputError
from uqtool.fitting.setup import Setup
from uqtool.fitting.time_order import ordered_by_time
from uqtool.messages import collecting, note, retract, warn
from uqtool.models.structured import comparable_features

FEW_TEST_GROUPS = 10
CHOICES = (
    "Name what related rows share with --split-by or, if new rows will repeat these too, pass "
    "--split-by none."
)


def keep_related_together(setup: Setup) -> Setup:
    """Group the rows that repeat one another, and order those that move with time.

    If uqtool made the split, it is made again.
    """
    for rows in (setup.fitting, setup.plan.test)[: 1 + setup.splits.is_made]:
        check_sentinels(rows, setup.reader.schema, setup.task.labels)
    if setup.layout.grouping.finds_copies:
        setup = _with_copies_grouped(setup)
    setup = ordered_by_time(setup)
    with collecting() as said:
        warn_of_giveaways(setup.fitting, setup.reader.schema, classes=setup.classifies)
    test = setup.plan.test
    count = len(test if test.relations.groups is None else np.unique(test.relations.groups))
    if count < min(FEW_TEST_GROUPS, len(test)):
        fix = ", or pass --folds 4" if setup.splits.is_made else ""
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
        if not setup.layout.grouping.split_by:
            raise InputError(
                f"About {found.near_share:.0%} of the rows have a near-copy, and past "
                f"{MOST_ROWS:,} rows those cannot be grouped. {CHOICES} Or lower --max-rows."
            )
        found = found._replace(near_share=0.0)  # the named column is taken to hold them together
    if found.groups is None or not (found.copies or found.near_share):
        return setup
    if obstacle := why_not_split_by(found.groups):
        raise InputError(f"{_described(found)}, but {obstacle}. {CHOICES}")
    note(
        f"{_described(found)}, so the rows are kept in {found.groups.max() + 1} groups (--split-by "
        "names a column instead, or none)."
    )
    ours, theirs = np.split(found.groups, [len(fitting)])
    is_related = np.isin(theirs, ours)
    if splits.is_made and is_related.any():
        retract(said)
        return setup.split_again(replace(setup.relations, groups=found.groups))
    plan = replace(setup.plan, test=test.grouped(theirs if splits.test else ours))
    if found.near_share and is_related.any():
        if is_related.all():
            raise InputError(f"Every row of {test.name} has a near-copy to be fitted on. {CHOICES}")
        note(f"{is_related.sum():,} rows of {test.name} are left out, as related to fitting rows.")
        plan = plan.leaving_out(np.flatnonzero(~is_related))
    return replace(setup, fitting=fitting.grouped(ours), plan=plan)


def _described(found: Found) -> str:
    kinds = [f"{found.copies} rows repeat another's input"] * bool(found.copies)
    kinds += [f"about {found.near_share:.0%} of the rows have a near-copy"] * bool(found.near_share)
    return " and ".join(kinds).capitalize()

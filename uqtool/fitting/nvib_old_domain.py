"""The rows of --prior-data: some for the prior or the fit, and others on which to measure."""

from contextlib import suppress
from typing import NamedTuple

from uqtool.data.copies import find_groups
from uqtool.data.rows import Rows
from uqtool.data.splits import first_table
from uqtool.errors import InputError
from uqtool.fitting.setup import Setup
from uqtool.messages import note
from uqtool.sampling import split


class OldDomain(NamedTuple):
    rows: Rows
    unseen: Rows | None = None
    is_scored: bool = False  # the unseen rows have what the report needs


def read_old_domain(setup: Setup, *, must_measure: bool) -> OldDomain | None:
    """With `must_measure`, a source that has no other split gives up half of its rows."""
    reader, source, options = setup.reader, setup.opened.data, setup.options
    other = source if options.prior_data is None else reader.sources.open(options.prior_data)
    if other is source or (other.address is not None and other.address == source.address):
        return None
    table = first_table(other)
    rows, is_labelled = reader.unlabelled(other.name, table), False
    if must_measure or setup.generation is not None:
        with suppress(InputError):  # labels are welcome, but not needed
            rows, is_labelled = reader.labelled(other.name, table, main=False), True
    for name in ("test", "validation"):
        if name in other.splits and other.splits[name]() is not table:
            try:
                unseen = reader.labelled(other.name, other.splits[name](), main=False)
            except InputError as error:
                note(f"The {name} split of {other.name} is not scored.", cells=str(error))
            else:
                used = rows.sample(options.prior_rows, options.seed)
                return OldDomain(used, unseen.sample(options.max_rows, options.seed), True)
    if not must_measure:
        return OldDomain(rows.sample(options.prior_rows, options.seed))
    rows = rows.sample(2 * options.prior_rows, options.seed)
    rows = rows.grouped(find_groups([rows], [], tabular=False, classes=False).groups)
    used, unseen = map(
        rows.take, split(rows.strata(), len(rows) // 2, options.seed, rows.relations)
    )
    if not len(used):
        raise InputError(f"--prior-data {other.name} needs two different rows. Give it more.")
    return OldDomain(used, unseen.sample(options.max_rows, options.seed), is_labelled)

"""What a fit takes from `--classes`, `--unlabelled`, and the files that `select` wrote."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch

from uqtool.backbones.batching import allocate
from uqtool.data.inputs import Inputs
from uqtool.data.labels import Labels
from uqtool.data.matching import Classes, read_classes
from uqtool.data.relations import group_keys
from uqtool.data.rounds import (
    SAMPLING,
    SUGGESTED,
    are_random,
    no_class_label,
    own_columns,
    pool_order,
    refuse_typos,
)
from uqtool.data.rows import Rows, read_inputs
from uqtool.data.sources import Reader
from uqtool.data.splits import first_table
from uqtool.data.table import Table
from uqtool.decisions.held_out import rows_needed
from uqtool.errors import InputError
from uqtool.fitting.setup import RunInputs, Setup
from uqtool.fitting.taps import features_of_names, layout_of, reads_depths
from uqtool.heads.core.chunks import chunks
from uqtool.heads.depth.head import EvenRow
from uqtool.heads.pool.space import Pool
from uqtool.heads.pool.votes import Unlabelled, forecast
from uqtool.messages import listing, note, recording
from uqtool.sampling import sample
from uqtool.tasks.columns import ColumnRoles
from uqtool.tasks.zero_shot import zero_shot

FOLDS = 5  # for chosen rows, of which too few are random to set any aside
FEWEST_POOL_ROWS = 50
MOST_SOFT_LABELS = 2**24  # pool rows × classes


def as_classification(opened: RunInputs) -> RunInputs:
    """A few labels may be all digits, or all alike, and so say little of the task."""
    options = opened.options
    if options.task is None and (options.classes or own_columns(first_table(opened.data))):
        return opened.with_options(task="classification")
    return opened


def with_given_classes(opened: RunInputs, roles: ColumnRoles) -> ColumnRoles:
    options = opened.options
    if not options.classes:
        return roles
    if roles.scores is not None:
        raise InputError("Logged scores have classes of their own. Leave --classes out.")
    names, found = read_classes(options.classes, options.encoding), None
    if opened.extractor is not None and not options.no_own_head and len(roles.inputs) == 1:
        found = zero_shot(opened.extractor, names)
    roles = replace(roles, classes=Classes(names, {}, found is not None, are_given=True))
    if found is None:
        return roles
    return replace(roles, own_head=found.head, prompting=found.settings or None)


def with_no_class(opened: RunInputs, roles: ColumnRoles) -> RunInputs:
    """A round's rows of no class are outliers."""
    if opened.options.ood_label or roles.task != "classification":
        return opened
    classes = roles.classes.names if roles.classes else ()
    label = no_class_label(first_table(opened.data), roles.targets.columns, classes)
    return opened.with_options(ood_label=label) if label else opened


def with_pool(opened: RunInputs, roles: ColumnRoles) -> tuple[RunInputs, ColumnRoles]:
    """Move the rows with no label to the pool, and settle how chosen rows are scored."""
    options, data, first = opened.options, opened.data, first_table(opened.data)
    is_a_round = bool(own_columns(first))
    may_have_a_pool = is_a_round or options.classes or options.unlabelled is not None
    if roles.task != "classification" or not may_have_a_pool:
        return opened, roles
    if not is_a_round and first.find(SUGGESTED) and not first.find(SAMPLING):
        raise InputError(
            f"{data.name} has lost its column {SAMPLING!r}, without which chosen rows would be "
            f"scored. Restore it or, if every row was drawn at random, remove {SUGGESTED!r}."
        )
    pool, splits = [], dict(data.splits)
    if options.unlabelled is not None:
        source = Reader(encoding=options.encoding, decimal=options.decimal).open(options.unlabelled)
        table = first_table(source)
        pool.append(table.take(np.sort(pool_order(table, options.seed))))
        added = [column for column in roles.inputs if not table.find(column)]
        are_guessed = roles.modality == "table" and not options.input_column
        if is_a_round and are_guessed and 0 < len(added) < len(roles.inputs) / 2:
            note(f"Left out, as the pool lacks them: {listing(added)}.")
            roles = replace(roles, inputs=[each for each in roles.inputs if each not in added])
    for name in (each for each in data.splits if each == "train" or len(splits) == 1):
        table = splits[name]()
        columns = roles.targets.class_columns(table, [], roles.inputs)
        labels = Labels.of(table, columns, roles.targets.label_map)
        is_empty = np.array([each is None for each in labels.values])
        if is_a_round and not options.classes:
            refuse_typos(labels)
        if is_empty.all():
            raise InputError(
                f"No row of {table.name} has a label. Fill some in, or predict from class names "
                "alone, uncalibrated: uqtool predict MODEL --classes A,B --data ROWS --out FILE."
            )
        if is_empty.any() and (is_a_round or pool):
            note(f"{table.name}: {is_empty.sum():,} rows have no label, and stay in the pool.")
            empty = table.take(np.flatnonzero(is_empty))
            pool.append(empty.take(np.sort(pool_order(empty, options.seed))))
            splits[name] = cache(partial(table.take, np.flatnonzero(~is_empty)))

    opened, is_chosen = with_no_class(opened, roles), not are_random([first]).all()
    if is_chosen and options.calibration_rows:
        raise InputError(
            "The rows that were drawn at random serve as --calibration-rows. Leave it out."
        )
    if is_chosen and options.test_data is None and len(splits) == 1:
        opened = opened.with_options(folds=options.folds or FOLDS)
    return replace(opened, data=replace(data, splits=splits), unlabelled=pool), roles


def with_unlabelled(setup: Setup) -> Setup:
    """Give every fit of this set-up the pool and the classes' names, to learn from."""
    is_random, options = are_random(setup.fitting.tables), setup.options
    count = int(is_random.sum())
    held_out = count - (-(-count // options.folds) + 1 if options.folds else 0)  # in any one fit
    if not is_random.all() and held_out < rows_needed(coverage := options.coverage or 0.9):
        lower = 10 * held_out // (held_out + 1) / 10 if held_out > 0 else None
        raise InputError(
            f"Only {count} labelled rows were drawn at random, too few for sets at {coverage:g}. "
            + (f"Pass --coverage {lower} until there are more." if lower else "Select more rows.")
        )
    has_more = setup.opened.unlabelled or options.classes or not is_random.all()
    if not (setup.classifies and has_more):
        return setup
    tables = _unscored(setup)
    found: dict[tuple[str, bool], Unlabelled] = {}

    def beyond_labels(fold: Setup) -> Unlabelled:
        """Each fold encodes a table's columns anew. Any other pool is the same for them all."""
        key = fold.reader.schema.model_dump_json(), reads_depths(fold)
        if key not in found:
            with recording(quiet=bool(found) or options.quiet, silent=True):
                found[key] = _read_pool(fold, tables)
        return found[key]

    return replace(setup, beyond_labels=beyond_labels)


def _read_pool(setup: Setup, tables: list[Table]) -> Unlabelled:
    source, prompting, own = setup.source, setup.roles.prompting or {}, setup.roles.own_head
    inputs = read_inputs(partial(_inputs, setup), tables, None) if tables else setup.fitting.inputs
    pool, names = source.features(inputs, "the pool"), None
    if "hypotheses" not in prompting:
        names = features_of_names(source, setup.fitting.inputs, setup.task.labels)
    rows, spelt, reader = pool.last, None if names is None else names.last, None
    if names is None and own is not None and prompting.get("unit_length"):
        spelt = own.weight  # captions, which only an image model's last layer is like
    elif reads_depths(setup):
        depths = pool.layers["depths"]
        reader = EvenRow.fit(layout_of(source), pool.last, depths)
        spelt = None if names is None else reader(names.last, names.layers["depths"])
        rows = allocate(len(rows), reader(rows[:1], depths[:1]))
        for part, *blocks in zip(*map(chunks, (rows, pool.last, depths)), strict=True):
            part[:] = reader(*blocks)
    return Unlabelled(Pool(rows, tabular=setup.tabular) if tables else None, spelt, reader)


def _inputs(setup: Setup, table: Table) -> Inputs:
    return setup.reader.unlabelled(table.name, table).inputs


def _unscored(setup: Setup) -> list[Table]:
    """Return the pool without the rows that have labels or are scored, or are related to those."""
    plan, split_by = setup.plan, setup.roles.grouping.split_by
    scored = [plan.test, *plan.ood.values(), *plan.shift.values()]
    known = np.concatenate([each.fingerprints() for each in (setup.fitting, *scored)])
    groups = np.setdiff1d(group_keys(plan.test.tables, split_by), 0)
    tables: list[Table] = []
    room = MOST_SOFT_LABELS // len(setup.task.labels)
    for table in setup.opened.unlabelled:
        rows = Rows(table.name, (table,), _inputs(setup, table))
        is_related = np.isin(group_keys([table], split_by), groups).any(axis=0)
        kept = np.flatnonzero(~np.isin(rows.fingerprints(), known) & ~is_related)
        known = np.concatenate([known, rows.fingerprints()])  # a round's empty rows are the pool's
        if room and len(kept):
            tables.append(table.take(kept[sample(np.zeros(len(kept)), room, setup.options.seed)]))
            room -= len(tables[-1])
    if (count := sum(map(len, tables))) < FEWEST_POOL_ROWS and setup.opened.unlabelled:
        note(f"Only {count} rows of the pool are neither labelled nor scored, so it is not used.")
        return []
    return tables


def next_labels(setup: Setup) -> dict[str, float] | None:
    if (known := setup.beyond_labels(setup)) is None:
        return None
    data = replace(setup.data_of(setup.fitting), unlabelled=known)
    return forecast(data, torch.from_numpy(are_random(setup.fitting.tables)))

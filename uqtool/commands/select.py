"""`select`: choose rows to label, and write them to a file that `fit-head` reads as it is."""

import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from uqtool import distributed
from uqtool.backbones.depths import plan_taps
from uqtool.backbones.extractor import Extractor
from uqtool.backbones.features import Features, FeatureSource, Precomputed
from uqtool.data.guessing import guess_input_columns, usually_named
from uqtool.data.inputs import Inputs, Items
from uqtool.data.labels import Labels, is_blank
from uqtool.data.matching import read_classes
from uqtool.data.names import LABEL_RANKS
from uqtool.data.overlap import ASIDE, FITTED
from uqtool.data.rounds import CHOSEN, RANDOM, SAMPLING, SUGGESTED, as_csv, own_columns, pool_order
from uqtool.data.rows import Rows
from uqtool.data.schema import InputSchema
from uqtool.data.sources import Reader
from uqtool.data.splits import first_table
from uqtool.data.table import Table, is_list
from uqtool.errors import InputError
from uqtool.heads.core.chunks import chunks
from uqtool.heads.pool.choosing import choose, doubt, in_scope
from uqtool.heads.pool.space import Pool
from uqtool.heads.predictions import as_array
from uqtool.messages import note
from uqtool.options.commands import SelectOptions
from uqtool.options.parse import refuse_given
from uqtool.predictor.output import copied, write_table
from uqtool.predictor.predictor import Predictor
from uqtool.predictor.stored import Stored, open_backbone, refuse_model_options, runtime_of
from uqtool.sampling import Positions
from uqtool.storage.checkpoint import names_checkpoint
from uqtool.storage.writing import write_files
from uqtool.tasks.zero_shot import reader_for, zero_shot

RANDOM_SHARE = 0.2
FEWEST_RANDOM_ROWS = 13  # for sets at 0.9, in each of five folds


@dataclass(frozen=True)
class Chooser:
    """A plain model, a checkpoint, or neither."""

    source: FeatureSource
    schema: InputSchema
    label_column: str = "label"
    stored: Stored | None = None
    predictor: Predictor | None = None


def select(options: SelectOptions) -> dict[str, Any]:
    out = Path(options.out).expanduser()
    reader = Reader(encoding=options.encoding, decimal=options.decimal)
    _check_replaceable(out, reader, options)
    whole = first_table(reader.open(options.data))
    order = pool_order(whole, options.seed)[: options.max_rows]
    if len(order) < len(whole):
        note(f"{whole.name}: choosing among a sample of {len(order):,} of its {len(whole):,} rows.")
    table = whole.take(np.sort(order))
    chooser = _chooser(table, options)
    if chooser.schema.modality == "vector" and out.suffix.lower() == ".csv":
        raise InputError("Embeddings do not fit in a CSV file. End --out in .jsonl or .parquet.")
    given = options.input_column if chooser.stored else ()
    rows = Rows(table.name, (table,), chooser.schema.read(table, given, [chooser.label_column]))

    random, chosen = _pick(chooser, rows, order.argsort().argsort(), options.rows)
    if chooser.stored is None and len(random) < FEWEST_RANDOM_ROWS:
        fewest = round(FEWEST_RANDOM_ROWS / RANDOM_SHARE)
        note(f"A first round of under {fewest} rows can be fitted only with a lower --coverage.")
    picked = np.random.default_rng(options.seed).permutation(np.concatenate([random, chosen]))
    columns, files = _own_cells(rows, picked, chooser, out, given)
    columns[chooser.label_column] = pa.nulls(len(picked), pa.string())
    if (suggested := _suggested(chooser, rows.inputs.take(picked), options)) is not None:
        columns[SUGGESTED] = suggested
    columns[SAMPLING] = np.where(np.isin(picked, random), RANDOM, CHOSEN)
    if distributed.is_first():
        write_files(files)
        if out.suffix.lower() == ".csv":
            write_files({out: as_csv(pa.table(columns))})
        else:
            write_table(out, [pa.table(columns)])
    counts = {"chosen": len(chosen), "random": len(random)}
    return {"out": str(out), "rows": len(picked), **counts, "label_column": chooser.label_column}


def _check_replaceable(out: Path, reader: Reader, options: SelectOptions) -> None:
    if not out.is_file() or not out.stat().st_size:
        return
    try:
        table = reader.open(out).scored_table()
        # Its labels stand before the columns that follow them, unless a person has moved them.
        labels = [c for c in table.columns if c not in own_columns(table)][-1:]
        is_unlabelled = own_columns(table) and table.columns[-1] == SAMPLING
        is_unlabelled = is_unlabelled and all(
            is_blank(table, c) for c in {*labels, *usually_named(table, LABEL_RANKS[:1])}
        )
    except InputError:
        is_unlabelled = False
    if not is_unlabelled:
        raise InputError(f"{out} may hold labels, so select never replaces it. Name another --out.")
    if not options.overwrite:
        raise InputError(f"{out} exists. Pass --overwrite, or another --out.")


def _chooser(table: Table, options: SelectOptions) -> Chooser:
    if options.model and names_checkpoint(options.model):
        refuse_given(options, ["classes", "ignore_column"], "has no effect with a checkpoint")
        stored = Stored.read(options.model)
        manifest, predictor = stored.open(options)
        if not predictor.task.classifies or manifest.module:
            what = "a module's head" if manifest.module else f"--task {manifest.task}"
            raise InputError(f"select is for one class a row from a model's files, not for {what}.")
        label = manifest.targets.columns[0] if len(manifest.targets.columns) == 1 else "label"
        label = "label" if "." in label else label
        reader = predictor.members["fitted"].source
        return Chooser(reader, manifest.inputs, label, stored, predictor)
    source: FeatureSource = Precomputed()
    if options.model:
        source = open_backbone(options.model, options, runtime_of(options))
        modality = source.located.modality
        source.tap(plan_taps(source.info.stages, modality))  # so that a fit finds them cached
    else:
        refuse_model_options(options, None)
        refuse_given(
            options, ["classes"], "only lets a MODEL suggest labels; give them to fit-head"
        )
        modality = "vector" if any(is_list(table.type(each)) for each in table.columns) else "table"
    taken = [table.require(name, "--ignore-column") for name in options.ignore_column]
    taken += own_columns(table)
    taken += usually_named(table, LABEL_RANKS if options.model else LABEL_RANKS[:1])
    columns = [table.require(name, "--input-column") for name in options.input_column]
    columns = columns or guess_input_columns(table, modality, taken)
    return Chooser(source, InputSchema.describe(modality, columns, [table]))


@torch.no_grad()
def _pick(
    chooser: Chooser, rows: Rows, order: Positions, count: int
) -> tuple[Positions, Positions]:
    """Return the random rows and the chosen. The first fifth of `order` is never chosen from."""
    labelled, no_class = (
        chooser.stored.seen(kind).repeats_of(rows) if chooser.stored else np.zeros(len(rows), bool)
        for kind in (FITTED, ASIDE)
    )
    labelled = labelled | _has_a_label(rows.tables[0], chooser)
    first = order[np.sort(np.unique(rows.inputs.digests[order], return_index=True)[1])]
    reserved = order[: round(RANDOM_SHARE * len(order))]
    free = first[~(labelled | no_class)[first]]
    if len(free) < count:
        raise InputError(
            f"{rows.name} has {len(free):,} different rows left to label. Lower --rows."
        )
    is_reserved = np.isin(free, reserved)
    # Should the others run out, more are drawn at random.
    wanted = max(round(RANDOM_SHARE * count), count - int((~is_reserved).sum()))
    random = free[:wanted]

    features = chooser.source.features(rows.inputs, rows.name)
    z, weights = Pool(features.last, tabular=chooser.schema.is_tabular).rows, torch.ones(len(rows))
    if chooser.predictor is not None:
        weights = _doubts(chooser.predictor, features)
        if no_class.any() and labelled.any():
            inside, outside = (torch.from_numpy(np.flatnonzero(x)) for x in (labelled, no_class))
            weights = weights * in_scope(z, weights, inside, outside).square()
    covering = np.setdiff1d(np.flatnonzero(labelled | no_class), reserved)
    candidates = free[wanted:][~is_reserved[wanted:]]
    chosen = choose(
        z, torch.from_numpy(candidates), torch.from_numpy(covering), weights, count - wanted
    )
    return random, np.array(chosen, dtype=np.int64)


def _has_a_label(table: Table, chooser: Chooser) -> NDArray[np.bool_]:
    """A pool in which every row has one can only be meant as a trial."""
    found = table.find(chooser.label_column)
    columns = [found] if found else usually_named(table, LABEL_RANKS[:1], chooser.schema.columns)
    cells = Labels.read(table, columns[0], {}).values if columns else [None] * len(table)
    has_one = np.array([each is not None for each in cells])
    if has_one.all() or not has_one.any():
        return np.zeros(len(table), dtype=bool)
    note(f"{table.name}: {has_one.sum():,} rows have a label already. Give it to fit-head too.")
    return has_one


def _doubts(predictor: Predictor, features: Features) -> Tensor:
    parts = map(as_array, chunks(torch.arange(len(features.last))))
    found = (predictor.predicted(features.take(each)) for each in parts)
    return torch.cat([doubt(each.log_probs).cpu() for each in found])


@torch.no_grad()
def _suggested(chooser: Chooser, inputs: Inputs, options: SelectOptions) -> list[str] | None:
    if (predictor := chooser.predictor) is not None:
        runs = predictor.batches(inputs, "the rows to label")
        places = torch.cat([run.prediction.log_probs.argmax(dim=1).cpu() for run, _ in runs])
        return [predictor.task.labels[each] for each in places.tolist()]
    if not options.classes or not isinstance(chooser.source, Extractor):
        return None
    names = read_classes(options.classes, options.encoding)
    if (found := zero_shot(chooser.source, names)) is None:
        note("This model cannot tell the classes by name, so it suggests none.")
        return None
    features = reader_for(chooser.source, found.settings).features(inputs, "the rows to label").last
    places = (features @ found.head.weight.T + found.head.bias).argmax(dim=1)
    return [found.head.labels[each] for each in places.tolist()]


def _own_cells(
    rows: Rows, picked: Positions, chooser: Chooser, out: Path, given: Sequence[str]
) -> tuple[dict[str, Any], dict[Path, bytes]]:
    """Return the rows' columns, and the files that must lie beside `out` for them to be opened."""
    table, inputs, files = rows.tables[0].take(picked), rows.inputs, {}
    replaced = {*map(table.find, (chooser.label_column, SUGGESTED, SAMPLING))}
    replaced |= {*usually_named(table, LABEL_RANKS[:1], chooser.schema.columns)}
    kept = [c for c in table.columns if c not in replaced and "binary" not in str(table.type(c))]
    columns = {column: copied(table, column) for column in kept}
    if isinstance(inputs, Items) and inputs.modality in ("image", "audio"):
        paths = []
        for row in picked.tolist():
            if isinstance(raw := inputs.raw(row), bytes):
                name = f"{inputs.digests[row].hex()}.{_suffix(raw, inputs.modality)}"
                files[path := out.with_name(f"{out.stem}-files") / name] = raw
            else:
                path = raw
            paths.append(Path(os.path.relpath(path, out.parent)).as_posix())
        (column,) = chooser.schema.find_columns(table, given, [chooser.label_column])
        columns = {column: paths} | {k: x for k, x in columns.items() if k != column}
    return columns, files


def _suffix(content: bytes, modality: str) -> str:
    if modality == "image":
        return str(Image.open(io.BytesIO(content)).format).lower()
    return {b"fLaC": "flac", b"OggS": "ogg", b"RIFF": "wav"}.get(content[:4], "mp3")

"""The steps that both fitting commands share: from features to heads, and on to a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from uqtool import checkpoint, distributed
from uqtool.backbones.extractor import Extractor
from uqtool.backbones.spec import Features
from uqtool.checkpoint import Tensors
from uqtool.data.inputs import Inputs
from uqtool.data.labels import Labels
from uqtool.data.matching import warn_if_permuted
from uqtool.data.splits import Splits, warn_of_overlap
from uqtool.data.table import Table
from uqtool.evaluation.assessment import Assessment
from uqtool.heads.base import Fit, FitData, Head, Linear
from uqtool.heads.baselines import fit_baselines
from uqtool.heads.probe import point_estimate
from uqtool.messages import warn
from uqtool.metrics.estimates import Array
from uqtool.models.manifest import DataRecord, Manifest
from uqtool.models.stored import SPLIT_FILE, bundle
from uqtool.options.commands import FittingOptions
from uqtool.report.files import write_report
from uqtool.tasks.reader import RowReader, Rows, fingerprints

NEAR_PERFECT = 0.98
CHECKED_ROWS = 20_000


@dataclass(frozen=True)
class Baselines:
    original: Head
    temperature: Fit
    logits: tuple[torch.Tensor, torch.Tensor] | None  # rows, and held-out logits for them

    @classmethod
    def fit(cls, data: FitData) -> "Baselines":
        point = point_estimate(data)
        logits = (point.held_out_rows, point.held_out) if data.classes else None
        return cls(*fit_baselines(data, point), logits)


def fit_data(
    manifest: Manifest,
    features: Features,
    targets: Array,
    own: Linear | None,
    device: str,
    **more: Any,
) -> FitData:
    return FitData(
        features=features.last.to(device),
        targets=torch.tensor(targets, device=device),
        classes=len(manifest.labels) if manifest.task == "classification" else 0,
        own_head=own and own.to(device),
        tabular=manifest.inputs.modality == "table",
        seed=manifest.seed,
        **more,
    )


def check_own_head(
    data: FitData,
    manifest: Manifest,
    own_labels: list[str],
    tables: Sequence[Table],
    *,
    are_fitting_rows: bool = True,
) -> None:
    """Warn of the two ways in which a model's own head misleads on the rows of `tables`."""
    if data.own_head is None or not data.classes:
        return
    rows = slice(None, None, -(-len(data.targets) // CHECKED_ROWS))
    predicted = data.own_head(data.features[rows]).argmax(dim=1).cpu().numpy()
    wanted = data.targets[rows].cpu().numpy()
    labels, targets, inputs = manifest.labels, manifest.targets, manifest.inputs.columns
    written = [
        label
        for table in tables
        for label in Labels.read(table, targets.find_columns(table, [], inputs)[0], {}).complete()
    ]
    own = own_labels if len(own_labels) > 1 else labels
    warn_if_permuted(predicted, wanted, labels, own, written[rows])
    if are_fitting_rows and (accuracy := float((predicted == wanted).mean())) >= NEAR_PERFECT:
        warn(
            f"The model is near perfect on the fitting rows ({accuracy:.1%} right), so it was "
            "probably trained on them. Its calibration needs rows it has not seen: give those as "
            "--data."
        )


def record_split(
    reader: RowReader, name: str, division: Splits, fitted_on: Inputs
) -> tuple[Rows, Tensors]:
    """Return the test rows and the tensors that remember the split, and note it in the manifest."""
    manifest = reader.manifest
    test = reader.labelled(name, division.test, main=division.origin.name == name)
    seen = fingerprints(fitted_on)
    warn_of_overlap(seen, fingerprints(test.inputs), "the test split")
    manifest.data = DataRecord(
        name=name,
        fit_rows=len(seen),
        test_rows=len(test),
        division=division.words,
        test=division.origin,
        test_digest=test.digest(manifest.labels),
        ood_label=reader.options.ood_label,
    )
    split = {"fit_fingerprints": np.unique(seen), "test_positions": test.table.rows}
    if division.outliers is not None:
        split["outlier_positions"] = division.outliers.rows
    return test, {key: torch.tensor(values) for key, values in split.items()}


def save(
    options: FittingOptions,
    manifest: Manifest,
    files: dict[str, Tensors],
    split: Tensors,
    extractor: Extractor | None,
    assessment: Assessment,
) -> dict[str, Any]:
    out = Path(options.out).expanduser()
    if distributed.is_first():
        stored, files = manifest.model_dump(mode="json"), files | {SPLIT_FILE: split}
        with checkpoint.writing(out, stored, files, overwrite=options.overwrite) as draft:
            if manifest.bundled and extractor is not None:
                bundle(extractor.located, draft / checkpoint.BUNDLE)
            write_report(draft, assessment.finished())
    distributed.wait_for_all()
    return assessment.finished().report

"""`--corrupt` and `--fgsm`: a sample of the test rows, damaged by degrees."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from uqtool import distributed
from uqtool.backbones.extractor import Extractor
from uqtool.backbones.features import Features
from uqtool.backbones.preprocessing import ImagePreprocessor
from uqtool.data.corruptions import CORRUPTIONS, SEVERITIES, corrupted
from uqtool.data.inputs import Items
from uqtool.data.rows import Rows
from uqtool.heads.depth.head import DepthHead
from uqtool.memory import BackOff
from uqtool.messages import progress
from uqtool.metrics.estimates import Groups, some
from uqtool.options.groups import ScoringOptions
from uqtool.predictor.predictor import Member, Predictor, ScoredPart
from uqtool.sampling import Positions, sample
from uqtool.tasks.plan import Plan
from uqtool.tasks.results import Scored

Results = Iterator[tuple[tuple[str, ...], Scored]]  # each under its place in the report

BATCH = 16


def stressed(
    parts: Sequence[ScoredPart], plan: Plan, groups: Groups, options: ScoringOptions
) -> Results:
    if not (options.corrupt or plan.fgsm):
        return
    chosen = sample(plan.test.strata(), options.stress_rows, options.seed)
    scores, positions = defaultdict(list), []
    for part in parts:
        if len(mine := np.flatnonzero(np.isin(part.positions, chosen))):
            positions.append(part.positions[mine])
            rows = part.rows.take(mine)
            for path, scored in _stress(part.predictor, rows, options.corrupt, plan.fgsm):
                scores[path].append(scored)
    for path, each in scores.items():
        yield path, replace(Scored.join(each, positions), groups=some(groups, chosen))


def _stress(predictor: Predictor, rows: Rows, corrupt: bool, levels: list[float]) -> Results:
    """Severity 0 and size 0 are the same rows, untouched."""
    assert isinstance(rows.inputs, Items)
    clean = predictor.score(rows)
    for name in CORRUPTIONS[rows.inputs.modality] if corrupt else ():
        yield ("corruption", name, "0"), clean
        for severity in SEVERITIES:
            inputs = corrupted(rows.inputs, name, severity)
            damaged = replace(rows, name=f"{name} {severity}", inputs=inputs)
            yield ("corruption", name, str(severity)), predictor.score(damaged)
    if levels:
        for level, scored in ({0.0: clean} | attacked(predictor, rows, levels)).items():
            yield ("fgsm", f"{level:g}"), scored


def attacked(predictor: Predictor, rows: Rows, levels: list[float]) -> dict[float, Scored]:
    """Score each model on the images that were made against it, at each size in pixel levels."""
    features: dict[float, dict[str, Features]] = defaultdict(dict)
    back_off = BackOff()

    def attack(member: Member, advance: Callable[[int], None], mine: Positions) -> list[Features]:
        found: list[Features] = []
        for start in range(0, len(mine), BATCH):
            batch = rows.take(mine[start : start + BATCH])
            for part in back_off(partial(_attack, predictor, member, batch, levels), len(batch)):
                found += part
            advance(len(batch) * distributed.processes())
        return found

    with progress("Attacking", len(rows) * len(predictor.members)) as advance:
        for name, member in predictor.members.items():
            by_row = distributed.shared_out(len(rows), partial(attack, member, advance))
            for index, level in enumerate(levels):
                features[level][name] = Features.join([each.take([index]) for each in by_row])
    return {level: predictor.score_features(each, rows) for level, each in features.items()}


def _attack(
    predictor: Predictor, member: Member, rows: Rows, levels: list[float], part: slice
) -> list[Features]:
    """Return each image's features under every level of attack."""
    rows = rows.take(np.arange(len(rows))[part])
    assert isinstance(member.source, Extractor) and isinstance(rows.inputs, Items)
    backbone, images = member.source.backbone, [rows.inputs[row] for row in range(len(rows))]
    assert isinstance(backbone.preprocessor, ImagePreprocessor)
    if backbone.preprocessor.padding == "none" and len(rows) > 1:
        single = (slice(row, row + 1) for row in range(len(rows)))
        return [_attack(predictor, member, rows, levels, each)[0] for each in single]
    batch = backbone.prepare(images)
    pixels = batch["pixel_values"].requires_grad_()
    with torch.enable_grad():
        features = member.source.forward(None, batch)
        loss = predictor.task.attack_loss(
            member.head.read(features.last, features.layers),
            torch.tensor(rows.targets, device=predictor.device),
        )
        (gradient,) = torch.autograd.grad(loss, pixels)
    black, white = (each.to(pixels) for each in backbone.preprocessor.pixel_range())
    one_level = gradient.sign() * (white - black).abs() / 255
    low, high = torch.minimum(black, white), torch.maximum(black, white)
    with torch.no_grad():
        moved = ((pixels + level * one_level).clamp(low, high) for level in levels)
        found = Features.join([member.source.forward(each, batch) for each in moved])
    if not isinstance(member.head, DepthHead):
        found.layers.pop("depths", None)
    return [found.take(slice(row, None, len(rows))).to("cpu") for row in range(len(rows))]

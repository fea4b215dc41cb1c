"""The fast gradient sign attack, white-box: through the backbone and each compared head."""

from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
import torch

from uqtool import distributed
from uqtool.backbones.preprocessing import ImagePreprocessor
from uqtool.backbones.spec import Features
from uqtool.data.inputs import Items
from uqtool.data.rows import Rows
from uqtool.heads.depth.head import DepthHead
from uqtool.messages import progress
from uqtool.models.heads import HeadPredictor, Member
from uqtool.retries import BackOff
from uqtool.tasks.scored import Scored

BATCH = 16


def attacked(predictor: HeadPredictor, rows: Rows, levels: list[float]) -> dict[float, Scored]:
    """Score each model on the images that were made against it, at each size in pixel levels."""
    features: dict[float, dict[str, Features]] = defaultdict(dict)
    back_off = BackOff()
    with progress("Attacking", len(rows) * len(predictor.members)) as advance:
        for name, member in predictor.members.items():

            def attack(mine: Any, member: Member = member) -> list[Features]:
                found: list[Features] = []
                for start in range(0, len(mine), BATCH):
                    batch = rows.take(mine[start : start + BATCH])
                    for part in back_off(
                        partial(_attack, predictor, member, batch, levels), len(batch)
                    ):
                        found += part
                    advance(len(batch) * distributed.processes())
                return found

            by_row = distributed.shared_out(len(rows), attack)
            for index, level in enumerate(levels):
                features[level][name] = Features.join([each.take([index]) for each in by_row])
    return {level: predictor.score_features(each, rows.targets) for level, each in features.items()}


def _attack(
    predictor: HeadPredictor, member: Member, rows: Rows, levels: list[float], part: slice
) -> list[Features]:
    """Return each image's features under every level of attack."""
    rows = rows.take(np.arange(len(rows))[part])
    assert member.backbone is not None and isinstance(rows.inputs, Items)
    backbone, images = member.backbone, [rows.inputs[row] for row in range(len(rows))]
    assert isinstance(backbone.preprocessor, ImagePreprocessor)
    if backbone.preprocessor.padding == "none" and len(rows) > 1:
        single = (slice(row, row + 1) for row in range(len(rows)))
        return [_attack(predictor, member, rows, levels, each)[0] for each in single]
    batch = backbone.prepare(images)
    pixels = batch["pixel_values"].requires_grad_()
    with torch.enable_grad():
        features = backbone(batch)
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
        found = Features.join([backbone(batch | {"pixel_values": each}) for each in moved])
    if not isinstance(member.head, DepthHead):
        found.layers.pop("depths", None)
    return [found.take(slice(row, None, len(rows))).to("cpu") for row in range(len(rows))]

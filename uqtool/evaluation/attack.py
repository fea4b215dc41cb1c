"""The fast gradient sign attack, white-box: through the backbone and each compared head."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from uqtool import distributed
from uqtool.backbones.preprocessing import ImagePreprocessor
from uqtool.backbones.spec import Features
from uqtool.data.inputs import Items
from uqtool.data.rows import Rows
from uqtool.messages import progress
from uqtool.models.heads import HeadPredictor, Member
from uqtool.tasks.scored import Scored

BATCH = 16


def attacked(predictor: HeadPredictor, rows: Rows, levels: list[float]) -> dict[float, Scored]:
    """Score each model on the images that were made against it, at each size in pixel levels."""
    features: dict[float, dict[str, Features]] = defaultdict(dict)
    with progress("Attacking", len(rows) * len(predictor.members)) as advance:
        for name, member in predictor.members.items():

            def attack(mine: Any, member: Member = member) -> list[Tensor]:
                found: list[Tensor] = []
                for start in range(0, len(mine), BATCH):
                    batch = rows.take(mine[start : start + BATCH])
                    found += _attack(predictor, member, batch, levels).unbind()
                    advance(len(batch) * distributed.processes())
                return found

            stacked = torch.stack(distributed.shared_out(len(rows), attack))
            for index, level in enumerate(levels):
                features[level][name] = Features(stacked[:, index])
    return {level: predictor.score_features(each, rows.targets) for level, each in features.items()}


def _attack(predictor: HeadPredictor, member: Member, rows: Rows, levels: list[float]) -> Tensor:
    """Return the attacked images' features: (rows, levels, width)."""
    assert member.backbone is not None and isinstance(rows.inputs, Items)
    backbone, images = member.backbone, [rows.inputs[row] for row in range(len(rows))]
    assert isinstance(backbone.preprocessor, ImagePreprocessor)
    if backbone.preprocessor.padding == "none" and len(rows) > 1:
        single = (rows.take(torch.tensor([row]).numpy()) for row in range(len(rows)))
        return torch.cat([_attack(predictor, member, each, levels) for each in single])
    batch = backbone.prepare(images)
    pixels = batch["pixel_values"].requires_grad_()
    with torch.enable_grad():
        loss = predictor.task.attack_loss(
            member.head(backbone(batch).last), torch.tensor(rows.targets, device=predictor.device)
        )
        (gradient,) = torch.autograd.grad(loss, pixels)
    black, white = (each.to(pixels) for each in backbone.preprocessor.pixel_range())
    one_level = gradient.sign() * (white - black).abs() / 255
    low, high = torch.minimum(black, white), torch.maximum(black, white)
    with torch.no_grad():
        moved = ((pixels + level * one_level).clamp(low, high) for level in levels)
        return torch.stack(
            [backbone(batch | {"pixel_values": each}).last for each in moved], 1
        ).cpu()

"""A detector's boxes, with how each lies among the others, and its query's states."""

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize

from uqtool.backbones.feature_cache import Columns
from uqtool.backbones.units import ModelReader, log_odds

STATISTICS, DETAILS = 8, 5  # the latter are the model's class, and corners from 0 to 1
LEAST_SCORE, MOST_BOXES = 0.05, 100
EDGE = 0.01


class BoxReader(ModelReader):
    version, auto_class = "boxes/1", "AutoModelForObjectDetection"

    def read(self, item: Image.Image) -> Columns:
        from torchvision.ops import box_convert

        output = self.network(**self.runnable.placed(self.runnable.preprocessor.transform([item])))
        logits, classes = output.logits[0].float().cpu(), self.network.config.num_labels
        if logits.shape[1] > classes:  # the last is "no object"; else each class has a sigmoid
            log_probs = logits.log_softmax(dim=1)[:, :classes]
            some = log_probs.logsumexp(dim=1)
        else:
            log_probs = logsigmoid(logits)
            some = (-logsigmoid(-logits).sum(dim=1).expm1()).clamp_min(1e-9).log()
        scores, labels = log_probs.max(dim=1)
        order = scores.argsort(descending=True, stable=True)[:MOST_BOXES]
        order = order[scores[order].exp() >= self.settings["least_score"]]
        corners = box_convert(output.pred_boxes[0].float().cpu(), "cxcywh", "xyxy").clamp(0, 1)
        # YOLOS puts its queries after the image's patches.
        patches, states = output.last_hidden_state[0].float().cpu().tensor_split([-len(logits)])
        image = getattr(output, "encoder_last_hidden_state", None)
        image = image[0] if isinstance(image, Tensor) else patches if len(patches) else states
        own = torch.stack([log_odds(scores), log_odds(some)], dim=1)[order]
        labels, corners = labels[order], corners[order]
        statistics = [own, _surroundings(corners, labels)]
        units = [*statistics, labels[:, None], corners, normalize(states[order])]
        return {
            "last": image.float().mean(dim=0),
            "units": torch.cat(units, dim=1),
            "size": torch.tensor(item.size),
        }


def _surroundings(corners: Tensor, labels: Tensor) -> Tensor:  # by falling score
    """A box that lies on or in a surer one of its class is likely to be a duplicate."""
    if not len(corners):
        return corners.new_zeros(0, STATISTICS - 2)
    areas = (corners[:, 2:] - corners[:, :2]).prod(dim=1).clamp_min(1e-8)
    low = corners[:, None, :2].maximum(corners[:, :2])
    high = corners[:, None, 2:].minimum(corners[:, 2:])
    shared = (high - low).clamp_min(0).prod(dim=2)
    overlap, inside = shared / (areas[:, None] + areas - shared), shared / areas[:, None]
    is_surer = torch.ones_like(shared, dtype=torch.bool).tril(-1)
    is_same = labels[:, None] == labels
    found = [
        areas.log(),
        ((corners < EDGE) | (corners > 1 - EDGE)).any(dim=1).float(),
        (overlap * (is_surer & is_same)).amax(dim=1),
        (overlap * (is_surer & ~is_same)).amax(dim=1),
        (inside * (is_surer & is_same)).amax(dim=1),
        (is_surer & is_same).sum(dim=1).log1p(),
    ]
    return torch.stack(found, dim=1)

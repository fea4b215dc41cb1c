"""Earlier releases' tensors, as this one would have stored them. No probability changes.

Each step goes by which tensors there are, never by a release's number.
"""

import torch
from torch.nn.functional import pad

from uqtool.decisions import ood
from uqtool.decisions.bounds import FeatureBounds
from uqtool.decisions.distances import MahalanobisModel, centroids, nearest_distance, sample_size
from uqtool.storage.checkpoint import Tensors

LAST, EARLY = "detector.distances.last.", "detector.distances.early."
# The fields that format 1 stores under another name than the code's.
STORED_NAMES = {
    "bounds": "fences",
    "distances": "landmarks",
    "has_distance": "gauged",
    "layer_distances": "strangeness",
}
OLD_NEIGHBOUR = 3  # the old score was the distance to the third nearest row
COMPARED_ROWS = 2000
PARTS = 10  # of the stored rows, each scored against the others


def upgraded(stored: Tensors) -> Tensors:
    """Return the tensors of `head.safetensors`, without any fitting row."""
    tensors = renamed(stored, {old: new for new, old in STORED_NAMES.items()})
    _add_newer_scores(tensors)
    if "held_out.nll" in tensors:  # tasks with several truths a row had a layout of their own
        tensors["held_out.nonconformity"] = tensors.pop("held_out.nll")[:, None]
    if "detector.bounds.low" not in tensors:
        bounds = FeatureBounds.widest(MahalanobisModel.from_tensors(tensors, LAST))
        tensors |= bounds.state_dict(prefix="detector.bounds.")
    if f"{LAST}bank" in tensors:
        _replace_rows(tensors)
        for prefix in (LAST, EARLY):
            _rotate_span(tensors, prefix)
    return tensors


def renamed(tensors: Tensors, names: dict[str, str] = STORED_NAMES) -> Tensors:
    """Return the tensors under the names that a checkpoint has for them."""
    return {
        ".".join(names.get(part, part) for part in key.split(".")): x for key, x in tensors.items()
    }


def _add_newer_scores(tensors: Tensors) -> None:
    """They get no weight, and no threshold."""
    newer = (0, len(ood.SCORES) - len(tensors["detector.thresholds"]))
    tensors["detector.weights"] = pad(tensors["detector.weights"], newer)
    tensors["detector.thresholds"] = pad(tensors["detector.thresholds"], newer, value=torch.inf)


def _replace_rows(tensors: Tensors) -> None:
    """Put centroids in place of the rows, and move the old score's figures to their scale."""
    rows, place = tensors.pop(f"{LAST}bank").float(), ood.SCORES.index("neighbours")
    rows = rows[:: -(-len(rows) // sample_size(rows.shape[1]))].unique(dim=0)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    geometry = MahalanobisModel.from_tensors(tensors, LAST)
    closest, classes = torch.cdist(geometry.whitened(rows), geometry.means).min(dim=1)
    _drop_lone_means(tensors, closest, classes)

    weights, thresholds = tensors["detector.weights"], tensors["detector.thresholds"]
    part, old, new = torch.arange(len(rows)) % PARTS, [], []
    for index in range(min(PARTS, len(rows), -(-COMPARED_ROWS * PARTS // len(rows)))):
        inside, outside = rows[part != index], rows[part == index]
        if not len(means := centroids(inside, classes[part != index])):
            weights[:, place], thresholds[place] = 0, torch.inf
            return
        old.append(torch.cdist(outside, inside).kthvalue(OLD_NEIGHBOUR, dim=1).values.double())
        new.append(nearest_distance(outside, means))
    (old_spread, old_mean), (new_spread, new_mean) = (
        torch.std_mean(torch.cat(each)) for each in (old, new)
    )
    slope = (new_spread + 1e-12) / (old_spread + 1e-12)
    shift = new_mean - slope * old_mean
    tensors[f"{LAST}centroids"] = centroids(rows, classes).half()
    weights[:, place] /= slope
    tensors["detector.offsets"] = tensors["detector.offsets"] - shift * weights[:, place]
    thresholds[place] = slope * thresholds[place] + shift
    if "reference.scores" in tensors:
        scores = tensors["reference.scores"] = tensors["reference.scores"].clone()
        scores[:, place] = slope * scores[:, place] + shift


def _drop_lone_means(tensors: Tensors, closest: torch.Tensor, classes: torch.Tensor) -> None:
    """The mean of a class with one row is that row, but for the rounding of the stored rows."""
    means = tensors[f"{LAST}means"]
    is_kept = torch.ones(len(means), dtype=torch.bool)
    is_kept[classes[closest < 0.01 * closest.median()]] = False
    if is_kept.sum() > 1:
        tensors[f"{LAST}means"] = means[is_kept]


def _rotate_span(tensors: Tensors, prefix: str) -> None:
    """The old basis of few rows' span came from the rows one by one, and gave them all back."""
    if (span := tensors.get(f"{prefix}span")) is not None:
        basis = tensors[f"{prefix}basis"].double()
        rotation = torch.linalg.svd(basis).U
        tensors[f"{prefix}span"] = (span.double() @ rotation).float()
        tensors[f"{prefix}basis"] = (rotation.T @ basis).float()

"""Growing a bagged forest with LightGBM, and copying its trees into tensors."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from uqtool.heads.base import FitData
from uqtool.heads.core.folds import Fold
from uqtool.heads.trees.forest import EVERY_LEAF, LEAVES, Bins, Forest

Objective = Literal["binary", "multiclass", "regression", "poisson", "gamma"]

MOST_ROUNDS, FEWEST_ROUNDS = 1000, 60  # for one output, and for each of many
PATIENCE = 1.5  # rounds without a gain, times the rate
MOST_COLUMNS_A_TREE = 60
REFITS, MANY_ROWS = 3, 50_000
SETTINGS = {
    "num_leaves": LEAVES,
    "min_data_in_leaf": 10,
    "min_data_per_group": 20,
    "min_data_in_bin": 1,
    "bagging_fraction": 0.8,
    "bagging_freq": 1,
    "deterministic": True,
    "force_col_wise": True,
    "feature_pre_filter": False,
    "verbosity": -1,
}


def grow(
    data: FitData,
    bins: Bins,
    folds: Sequence[Fold],
    targets: Tensor,  # (rows,) classes, or (rows, targets)
    objective: Objective,
    rate: float,
    **settings: Any,
) -> tuple[Forest, Tensor]:
    """Return the forest, and each row's outputs from the trees that did not see it, or else NaN.

    All folds stop at one round, which flatters their held-out rows less than one each would.
    """
    import lightgbm

    is_category = (bins.categories > 0).cpu().numpy()
    cells = torch.cat([bins(each).T.float().cpu() for each in data.features.split(2**14)]).numpy()
    cells[(cells == 0) & ~is_category] = np.nan
    outputs = data.classes if objective == "multiclass" else targets[0].numel()
    rounds = max(FEWEST_ROUNDS, MOST_ROUNDS // outputs)
    rate = max(rate, 15 / rounds)
    # On macOS, torch and LightGBM each bring an OpenMP, and a second team of threads crashes.
    is_threaded = len(cells) > MANY_ROWS and sys.platform != "darwin"
    settings = SETTINGS | {
        "objective": objective,
        "num_class": outputs if objective == "multiclass" else 1,
        "learning_rate": rate,
        "feature_fraction": min(
            0.6 if len(is_category) > 4 else 1, MOST_COLUMNS_A_TREE / len(cells.T)
        ),
        "num_threads": torch.get_num_threads() if is_threaded else 1,
        "seed": data.seed % 2**31,
        **settings,
    }
    pairs = [(each.train.cpu().numpy(), each.held_out.cpu().numpy()) for each in folds]
    # Folds that go by time, or hold out only a sample, leave rows that no forest has seen.
    is_refitted = len(folds) == 1 or data.relations.times is not None
    held_out, bags = [], []
    for target in targets.view(len(targets), -1).T.cpu().numpy():
        # In LightGBM 4.3, each refit sets the categories again, which needs the raw cells.
        rows = lightgbm.Dataset(
            cells,
            target,
            categorical_feature=np.flatnonzero(is_category).tolist(),
            params=settings,
            free_raw_data=False,
        )
        patience = lightgbm.early_stopping(round(PATIENCE / rate), verbose=False)
        callbacks: Any = [patience, lambda _: data.progress("boosted trees")]
        found: Any = lightgbm.cv(
            settings, rows, rounds, pairs, callbacks=callbacks, return_cvbooster=True
        )
        boosters = found["cvbooster"].boosters
        best = found["cvbooster"].best_iteration
        held_out.append([each.dump_model(best)["tree_info"] for each in boosters])
        if is_refitted:
            seeds = range(REFITS if len(cells) <= MANY_ROWS else 1)
            refits = (lightgbm.train(settings | {"bagging_seed": x}, rows, best) for x in seeds)
            bags.append([each.dump_model()["tree_info"] for each in refits])
    classes = settings["num_class"]
    forest = as_forest(bins, held_out, classes)
    raw = data.features.new_full((len(cells), outputs), torch.nan, dtype=torch.float64)
    for bag, fold in enumerate(folds):
        raw[fold.held_out] = forest(data.features[fold.held_out])[:, bag]
    return as_forest(bins, bags, classes) if is_refitted else forest, raw


def as_forest(bins: Bins, dumps: list[list[list[Any]]], classes: int = 1) -> Forest:
    """`dumps` are LightGBM's trees, by target and then by bag. A round has one for each class."""
    rounds = max(len(trees) for bags in dumps for trees in bags) // classes
    leaves = np.zeros((len(dumps[0]), len(dumps) * classes, rounds, LEAVES), dtype=np.float32)
    ends, rules = [0, *bins.sizes.cumsum(dim=0).tolist()], []
    for target, bags in enumerate(dumps):
        for bag, trees in enumerate(bags):
            for number, tree in enumerate(trees):
                place = bag, target * classes + number % classes, number // classes
                index = int(np.ravel_multi_index(place, leaves.shape[:3]))
                values: list[float] = []
                rules += [(index, *x) for x in _rules(tree["tree_structure"], ends, values)]
                leaves[place][LEAVES - len(values) :] = values[::-1]
    device = bins.cuts.device
    table = torch.tensor(rules, dtype=torch.int32, device=device).view(-1, 4)
    return Forest(bins=bins, rules=table, leaves=torch.from_numpy(leaves).to(device))


def _rules(node: Any, ends: list[int], values: list[float]) -> Iterator[tuple[int, int, int]]:
    """Yield the ranges of bins that go left, with the leaves that they keep.

    Leaves join `values` from the right, and take the bits from the highest down. So a row that goes
    right need rule nothing out, as its own leaf comes before any on the left.
    """
    if "leaf_value" in node:
        values.append(node["leaf_value"])
        return
    before = len(values)
    yield from _rules(node["right_child"], ends, values)
    kept = EVERY_LEAF - (2 ** (LEAVES - before) - 2 ** (LEAVES - len(values)))
    start, stop = ends[node["split_feature"] : node["split_feature"] + 2]
    if node["decision_type"] == "==":
        for category in map(int, str(node["threshold"]).split("||")):
            yield start + category, start + category + 1, kept
    else:  # without gaps in the fit, LightGBM reads one as 0, which is its bin
        gaps_go_left = node["default_left"] or node["missing_type"] == "None"
        yield start + (not gaps_go_left), min(start + int(node["threshold"]) + 1, stop), kept
    yield from _rules(node["left_child"], ends, values)

"""Finding a network's weights in what a trainer saved: under any key, behind any prefix."""

import argparse
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from uqtool.errors import InputError
from uqtool.messages import listing

State = dict[str, Tensor]

DEEPEST = 3  # dictionaries, one inside another
WRAPPERS = re.compile(r"^module\.|(?<![^.])(_orig_mod|_fsdp_wrapped_module)\.")
AVERAGED = re.compile(r"(?<![a-z])(ema|swa|averaged)(?![a-z])")
TIMM_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model")
SETTINGS_KEYS = ("args", "hyper_parameters", "hparams", "config", "cfg", "data_config")


class Saved(NamedTuple):
    state: State  # under the network's own names
    beside: State  # the other tensors of the module that held the network
    place: str  # in the file
    rivals: list[str]  # other places that hold such a network
    settings: dict[str, Any]  # of the training run


def read_training_file(path: Path, names: Collection[str], loader: int) -> Saved:
    """`names` are those of the network's own tensors. A pickle must have been allowed."""
    content = _read(path)
    found = [
        (count, f"{key}{prefix}", state, prefix)
        for key, state in _states(content)
        for prefix, count in (_prefixes(state, names) or {"": 0}).items()
    ]
    if not found:
        held = listing(content) if isinstance(content, Mapping) else f"a {type(content).__name__}"
        raise InputError(f"{path} holds {held}, and no weights. Save the model's `state_dict()`.")
    if loader == 1:  # which knew only timm's own keys
        keys = [key for key in TIMM_KEYS if isinstance(content, Mapping) and content.get(key)]
        found = [each for each in found if not keys or each[1].startswith(f"{keys[0]}/")]
    most = max(count for count, *_ in found)
    best = [each for each in found if each[0] >= 0.9 * most]
    # As in timm, a moving average of the weights is the model to use.
    _, place, state, prefix = min(best, key=lambda each: (not AVERAGED.search(each[1]), -each[0]))
    rivals = [other for _, other, *_ in best if other != place]
    others = tuple(each[3] for each in best if each[2] is state)
    return Saved(
        {key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)},
        {key: x for key, x in state.items() if not key.startswith(others)},
        place.rstrip("./"),
        [each.rstrip("./") for each in rivals],
        _settings(content),
    )


def _read(path: Path) -> Any:
    if path.suffix == ".safetensors":
        return load_file(path)
    try:
        # Trainers keep NumPy numbers, paths and their own classes beside the weights.
        return torch.load(path, map_location="cpu", weights_only=False)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"{path} refers to code that is not installed ({error}). Install that or, where it "
            "loads, save its state_dict alone."
        ) from error
    except Exception as error:  # a damaged pickle can fail in any way
        raise InputError(
            f"{path} is no whole file from `torch.save` ({error}). Save or fetch it again."
        ) from error


def _states(content: Any, key: str = "") -> Iterator[tuple[str, State]]:
    if isinstance(content, torch.nn.Module):
        content = content.state_dict()
    if not isinstance(content, Mapping) or key.count("/") > DEEPEST:
        return
    tensors = {k: x for k, x in content.items() if isinstance(k, str) and isinstance(x, Tensor)}
    if tensors:
        yield key, {WRAPPERS.sub("", name): x for name, x in tensors.items()}
    for name, inner in content.items():
        if isinstance(name, str):  # an optimiser numbers its states
            yield from _states(inner, f"{key}{name}/")


def _prefixes(state: State, names: Collection[str]) -> Counter[str]:
    """Count, for each prefix, the tensors that have one of the names behind it."""
    by_prefix: dict[str, int] = defaultdict(int)
    for key in state:
        for start in [0, *(dot.end() for dot in re.finditer(r"\.", key))]:
            by_prefix[key[:start]] += key[start:] in names
    counts = +Counter(by_prefix)
    if counts and max(counts.values()) < len(names) / 2:  # perhaps names that timm will translate
        return Counter({max(counts, key=lambda prefix: (counts[prefix], -len(prefix))): 1})
    return counts


def _settings(content: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key in SETTINGS_KEYS if isinstance(content, Mapping) else ():
        each = content.get(key)
        each = vars(each) if isinstance(each, argparse.Namespace) else each
        if isinstance(each, Mapping):
            found |= {name: value for name, value in each.items() if value is not None}
    return found

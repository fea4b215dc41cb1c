"""A timm architecture with a file of weights, built as the file says that it was trained."""

import argparse
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from safetensors.torch import load_file
from torch import Tensor

from uqtool.backbones.spec import BackboneSpec
from uqtool.errors import InputError
from uqtool.messages import listing

PREPROCESSING = ("mean", "std", "interpolation", "crop_pct", "crop_mode")  # as timm's train.py has
NOT_TRAINED = re.compile(
    r"n_averaged|num_batches_tracked|.*(loss|criterion|metric).*", re.IGNORECASE
)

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


def at_size(create: Callable[..., Any], image_size: int | None) -> Any:
    if image_size is not None:
        with suppress(TypeError):  # a convolutional network takes any size as it is
            return create(img_size=image_size)  # resamples position embeddings
    return create()


def build(spec: BackboneSpec) -> tuple[Any, dict[str, Any], list[str]]:
    """Return the network, the preprocessing that the file names, and any warnings."""
    architecture, file = spec.model, Path(spec.weights or "")
    if not timm.is_model(architecture):
        raise InputError(
            f"--weights needs a timm architecture as MODEL, such as resnet18, not {architecture}."
        )
    blank: Any = timm.create_model(architecture)
    known, shapes = blank.pretrained_cfg, {k: x.shape for k, x in blank.state_dict().items()}
    saved = read_training_file(file, shapes.keys(), spec.loader)
    heads, convs = (_names(known.get(key)) for key in ("classifier", "first_conv"))
    state, unused = _with_head(saved, heads, getattr(blank, "head_hidden_size", blank.num_features))
    classes = len(state.get(f"{heads[0]}.weight", ())) if heads else 0
    if classes and (bias := f"{heads[0]}.bias") in shapes:
        state = {bias: torch.zeros(classes)} | state
    channels, *size = known["input_size"]
    if convs and (first := f"{convs[0]}.weight") in state and state[first].dim() == 4:
        channels = channels * state[first].shape[1] // shapes[first][1]

    settings = saved.settings if spec.loader > 1 else {}
    stored = _preprocessing(settings, channels)
    size = list(stored.get("input_size", (channels, *size))[1:])
    overlay: dict[str, Any] = {"num_classes": classes, "custom_load": False, "label_offset": 0}
    overlay |= {"input_size": (channels, *known["input_size"][1:])}
    arguments = dict(settings.get("model_kwargs") or {})
    if settings.get("gp"):
        arguments["global_pool"] = settings["gp"]
    arguments |= {"num_classes": classes, "in_chans": channels}

    def create(**more: Any) -> Any:
        return timm.create_model(
            architecture,
            pretrained=True,
            pretrained_cfg_overlay=overlay | {"state_dict": dict(state)},
            **arguments | more,
        )

    wanted: Any = spec.image_size or ("input_size" in stored and tuple(size)) or None
    try:
        network = at_size(create, wanted)
    except RuntimeError as error:
        raise _mismatch(file, architecture, saved, error) from error
    built = network.state_dict()
    resampled = [k for k in built.keys() & state.keys() if built[k].numel() != state[k].numel()]
    if resampled and not (wanted or "img_size" in arguments):
        raise InputError(
            f"{file} was not trained at the usual image size of {architecture}: its "
            f"{min(resampled)} has another shape. Pass the size it was trained at as --image-size."
        )
    return network, stored | {"input_size": (channels, *size)}, _warnings(file, saved, unused)


def _names(given: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


def _with_head(saved: Saved, heads: tuple[str, ...], width: int) -> tuple[State, State]:
    """Move a replaced head, which is one linear layer, to the architecture's own place for it.

    Return the state, and the trained tensors that it leaves out.
    """
    beside = {k: x for k, x in saved.beside.items() if x.dim() and not NOT_TRAINED.fullmatch(k)}
    if len(heads) != 1 or f"{heads[0]}.weight" in saved.state:
        return saved.state, beside
    # torchvision and hand-written modules use these names, whatever timm's is.
    tops = (f"{heads[0]}.", "fc.", "classifier.", "heads.")
    inside = {key: x for key, x in saved.state.items() if key.startswith(tops)}
    state, head = {k: x for k, x in saved.state.items() if k not in inside}, inside or beside
    weights = [key for key in head if not key.endswith("bias")]
    if len(weights) != 1 or head[weights[0]].shape[1:] != (width,):
        return state, inside | beside
    moved = {f"{heads[0]}.{key.rpartition('.')[2]}": x for key, x in head.items()}
    return state | moved, beside if inside else {}


def _preprocessing(settings: dict[str, Any], channels: int) -> dict[str, Any]:
    found = {name: settings[name] for name in PREPROCESSING if settings.get(name)}
    for name in found.keys() & {"mean", "std"}:
        values = torch.as_tensor(found[name], dtype=torch.float64).flatten().tolist()
        found[name] = tuple(values * (channels if len(values) == 1 else 1))
    size = settings.get("input_size") or settings.get("img_size") or settings.get("image_size")
    if size:
        sides = [size] * 2 if isinstance(size, int) else list(size)[-2:]
        found["input_size"] = (channels, sides[0], sides[-1])
    return found


def _mismatch(file: Path, architecture: str, saved: Saved, error: RuntimeError) -> InputError:
    named = saved.settings.get("model") or saved.settings.get("arch")
    fix = "Give the architecture that it was trained as, or pass the network to uqtool.fit_head."
    if isinstance(named, str) and timm.is_model(named) and named != architecture:
        fix = f"It was trained as {named}: give that as MODEL."
    cause = " ".join(str(error).split())[:200]
    return InputError(
        f"{file} holds {len(saved.state)} tensors ({listing(saved.state, 3)}), which do not make "
        f"a {architecture} ({cause}). {fix}"
    )


def _warnings(file: Path, saved: Saved, unused: State) -> list[str]:
    found = []
    if unused:
        found.append(
            f"The trained weights {listing(unused, 4)} of {file.name} are not used: only a head "
            "of one linear layer is."
        )
    if saved.rivals:
        kind = "a moving average" if AVERAGED.search(saved.place) else "the first"
        found.append(
            f"{file.name} holds several networks. {saved.place} is used, as {kind}, and not "
            f"{listing(saved.rivals)}. To use another, save its state alone."
        )
    return found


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
    counts: Counter[str] = Counter()
    for key in state:
        for start in [0, *(dot.end() for dot in re.finditer(r"\.", key))]:
            counts[key[:start]] += key[start:] in names
    counts = +counts  # without the zeros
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

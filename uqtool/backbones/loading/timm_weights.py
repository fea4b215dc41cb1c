"""A timm architecture with a file of weights, built as the file says that it was trained."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch

from uqtool.backbones.loading.training_files import AVERAGED, Saved, State, read_training_file
from uqtool.backbones.spec import BackboneSpec
from uqtool.errors import InputError
from uqtool.messages import listing

PREPROCESSING = ("mean", "std", "interpolation", "crop_pct", "crop_mode")  # as timm's train.py has
NOT_TRAINED = re.compile(
    r"n_averaged|num_batches_tracked|.*(loss|criterion|metric).*", re.IGNORECASE
)


class Built(NamedTuple):
    network: Any
    stored: dict[str, Any]  # the preprocessing that the file names
    warnings: list[str]


def build(spec: BackboneSpec, at_size: Callable[[Callable[..., Any], int | None], Any]) -> Built:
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
    return Built(
        network, stored | {"input_size": (channels, *size)}, _warnings(file, saved, unused)
    )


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

"""Pooling a network at several depths, in the one pass that also gives the last layer."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any, Literal

import numpy as np
import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn
from torch.nn.functional import pad

from uqtool.backbones.preprocessing import Batch
from uqtool.backbones.stages import Stage, first_tensor
from uqtool.errors import InputError

Statistic = Literal["mean", "spread", "grid", "covariance", "token mean"]

# Where each statistic is taken, in eighths of the depth for images and in sixths for the rest.
PLANS: dict[str, tuple[int, dict[Statistic, Sequence[int]]]] = {
    "image": (
        8,
        {
            "mean": (2, 4, 5, 6, 7),
            "spread": (2, 4, 5, 6, 7, 8),
            "grid": (4, 5, 6),
            "covariance": (5, 6),
        },
    ),
    "text": (6, {"token mean": range(7)}),
    "audio": (6, {"mean": range(7), "spread": range(7)}),
}
GRID = 4  # cells a side
MOST_CHANNELS: dict[Statistic, int] = {"grid": 128, "covariance": 64}
WIDEST, NARROWEST = 2**14, 2**11  # numbers a row, from all the taps
MOST_NUMBERS = 2**28  # in all the rows, while they can be narrowed
# Keeps a root and its gradient finite. It is a floor, as the ONNX exporter would not add so little.
TINY = 1e-12

DEPTH = 0.4  # as a share of the layers that run
MOST_EARLY_CHANNELS = 1024


class Tap(BaseModel, extra="forbid", frozen=True):
    """One statistic of one stage. Checkpoints store these, so none may change its meaning."""

    station: int  # the stage's index
    stations: int  # how many stages the network has
    module: str
    call: int = Field(1, repr=False)  # these two follow from the rest, so no cache key holds them
    channels_first: bool = Field(False, repr=False)
    statistic: Statistic
    channels: int  # any more are folded onto these

    @property
    def width(self) -> int:
        if self.statistic == "covariance":
            return self.channels * (self.channels + 1) // 2
        return self.channels * (GRID**2 if self.statistic == "grid" else 1)

    @property
    def depth(self) -> float:
        return self.station / max(1, self.stations - 1)


def plan_taps(stages: Sequence[Stage], modality: str, rows: int = 1) -> list[Tap]:
    """The more rows there are, the fewer numbers each gets."""
    if len(stages) < 2:
        return []
    parts, plan = PLANS[modality]
    places = {
        (round(at * (len(stages) - 1) / parts), statistic): None
        for statistic, depths in plan.items()
        for at in depths
    }
    taps = [
        Tap(
            station=at,
            stations=len(stages),
            module=stages[at].module,
            call=stages[at].call,
            channels_first=stages[at].channels_first,
            statistic=statistic,
            channels=min(stages[at].shape[-1], MOST_CHANNELS.get(statistic, WIDEST)),
        )
        for at, statistic in sorted(places, key=lambda place: place[0])
    ]
    budget = max(NARROWEST, min(WIDEST, 2 ** int(math.log2(MOST_NUMBERS / rows))))
    while sum(tap.width for tap in taps) > budget:
        at = max(range(len(taps)), key=lambda index: taps[index].width)
        taps[at] = taps[at].model_copy(update={"channels": -(-taps[at].channels // 2)})
    return taps


def relocated(taps: Sequence[Tap], network: nn.Module, stages: Sequence[Stage]) -> list[Tap]:
    """A library's new release may have renamed the modules that a checkpoint names."""
    names = dict(network.named_modules())
    if not (lost := [tap.module for tap in taps if tap.module not in names]):
        return list(taps)
    if len(stages) != taps[0].stations:
        raise InputError(
            f"The checkpoint reads {lost[0]}, which the installed library's model lacks. Install "
            "the versions that `uqtool inspect` lists, or fit again."
        )
    places = (stages[tap.station] for tap in taps)
    return [
        tap.model_copy(update={"module": place.module, "call": place.call})
        for tap, place in zip(taps, places, strict=True)
    ]


@contextmanager
def tapping(
    network: nn.Module, taps: Sequence[Tap], mask: Tensor | None
) -> Iterator[dict[int, Tensor]]:
    """Yield each tap's values by its number. They are pooled at once, and so hold no memory."""
    found: dict[int, Tensor] = {}
    calls: Counter[str] = Counter()

    def pool_at(name: str, _: nn.Module, __: object, output: Any) -> None:
        calls[name] += 1
        mine = [i for i, tap in enumerate(taps) if (tap.module, tap.call) == (name, calls[name])]
        if mine and (x := first_tensor(output)) is not None:
            x = x.float().movedim(1, -1) if taps[mine[0]].channels_first else x.float()
            found.update(zip(mine, pool(x, mask, [taps[i] for i in mine]), strict=True))

    with ExitStack() as hooks:
        for name in {tap.module for tap in taps}:
            hook = partial(pool_at, name)
            hooks.enter_context(network.get_submodule(name).register_forward_hook(hook))
        yield found


def pool(x: Tensor, mask: Tensor | None, taps: Sequence[Tap]) -> Iterator[Tensor]:
    """`x` is (rows, positions..., channels). Each result is (rows, the tap's width)."""
    positions = x.flatten(1, -2)
    if taps[0].statistic == "token mean":
        yield _folded(_token_mean(positions, mask), taps[0].channels)
        return
    shares = _mean_weights(positions, mask)
    mean = shares @ positions
    centred = positions - mean
    for tap in taps:
        if tap.statistic == "mean":
            yield _folded(mean[:, 0], tap.channels)
        elif tap.statistic == "spread":
            variance = (shares @ centred.square())[:, 0]
            yield _folded(variance.clamp_min(TINY).sqrt(), tap.channels)
        elif tap.statistic == "grid":
            yield _folded(_grid(x), tap.channels).flatten(1)
        else:
            yield _covariance(_folded(centred, tap.channels))


def _token_mean(tokens: Tensor, mask: Tensor | None) -> Tensor:
    """Each token counts at length 1, as a language model's first is hundreds of times longer."""
    real = torch.ones_like(tokens[:, :, 0]) if mask is None else mask
    real = pad(real, (0, tokens.shape[1] - real.shape[1])) > 0  # some models add padding
    tokens = tokens.where(real[..., None], 0)  # whose states may not be finite
    weights = torch.linalg.vector_norm(tokens, dim=2).square().clamp_min(TINY).rsqrt()
    return (weights[:, None] @ tokens)[:, 0] / real.sum(dim=1, keepdim=True)


def real_frames(mask: Tensor, frames: Tensor) -> Tensor:  # (rows, samples), (rows, frames, width)
    """Whisper pads every clip to 30 seconds, and its frames are coarser than its mask."""
    count = frames.shape[1]
    starts = torch.arange(count, device=frames.device) * mask.shape[1]
    return starts < mask.sum(dim=1, keepdim=True) * count


def _mean_weights(positions: Tensor, mask: Tensor | None) -> Tensor:  # (rows, 1, positions)
    if mask is None or mask.dim() != 2:
        return torch.full_like(positions[:, None, :, 0], 1 / positions.shape[1])
    real = real_frames(mask, positions).to(positions)
    return (real / real.sum(dim=1, keepdim=True))[:, None]


def _grid(x: Tensor) -> Tensor:  # (rows, GRID², channels)
    if x.dim() == 3:  # patches, after any class tokens
        side = math.isqrt(x.shape[1])
        x = x[:, -side * side :].unflatten(1, (side, side))
    return (x.flatten(1, 2).mT @ x.new_tensor(_cell_shares(*map(int, x.shape[1:3])))).mT


@lru_cache(64)
def _cell_shares(*sides: int) -> Any:  # (positions, GRID²)
    """Adaptive average pooling as a product, which is several times quicker on small maps."""
    shares, cell = [], np.arange(GRID)
    for side in sides:
        at = np.arange(side)[:, None]
        inside = ((at + 1) * GRID > cell * side) & (at * GRID < (cell + 1) * side)
        shares.append((inside / inside.sum(axis=0)).astype(np.float32))
    return np.kron(*shares)


def _covariance(centred: Tensor) -> Tensor:
    """Take signed roots, or a few strong channels would be all that counts."""
    upper = torch.tensor(_upper_triangle(int(centred.shape[2])), device=centred.device)
    products = (centred.mT @ centred).flatten(1).index_select(1, upper) / centred.shape[1]
    return products * products.abs().clamp_min(TINY).rsqrt()


@lru_cache(64)
def _upper_triangle(side: int) -> Any:
    return np.flatnonzero(np.tri(side, dtype=bool).T)


def _folded(x: Tensor, channels: int) -> Tensor:
    """Add runs of channels with alternating signs, which keeps distances on average."""
    if x.shape[-1] <= channels:
        return x
    short = -x.shape[-1] % channels
    total, *runs = (pad(x, (0, short)) if short else x).split(channels, dim=-1)
    for at, run in enumerate(runs):
        total = total + run if at % 2 else total - run
    return total


def find_early_layer(
    network: nn.Module, run: Callable[[Batch], object], batch: Batch
) -> str | None:
    """Return a layer of an image model in which textures still show.

    The last layer has learnt to ignore what does not name a class, and so misses some outliers.
    """
    rows = len(next(iter(batch.values())))
    fits: dict[str, bool] = {}  # in the order in which the layers last ran

    def judge(name: str, layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        fits.pop(name, None)
        if arguments and arguments[0].dim() >= 3 and len(arguments[0]) == rows:
            _, positions, channels = _channels_last(layer, arguments[0]).shape
            fits[name] = positions > 1 and 8 <= channels <= MOST_EARLY_CHANNELS

    with ExitStack() as hooks:
        for name, layer in network.named_modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(partial(judge, name)))
        run(batch)
    suitable = [name for name, verdict in fits.items() if verdict]
    return suitable[int(DEPTH * len(suitable))] if suitable else None


def pool_early(layer: nn.Module, inputs: Tensor) -> Tensor:  # (rows, 2 × channels)
    """Return each channel's mean and spread over the picture."""
    positions = _channels_last(layer, inputs).float()
    mean = positions.mean(dim=1)
    spread = (positions.square().mean(dim=1) - mean.square()).clamp_min(0).sqrt()
    return torch.cat([mean, spread], dim=1)


def _channels_last(layer: nn.Module, inputs: Tensor) -> Tensor:  # (rows, positions, channels)
    if isinstance(layer, nn.Conv2d):
        return inputs.flatten(2).transpose(1, 2)
    return inputs.flatten(1, -2)

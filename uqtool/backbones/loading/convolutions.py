"""Running a convolutional network faster, wherever its features prove to stay the same."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from uqtool.backbones.backbone import Backbone
from uqtool.backbones.depths import plan_taps
from uqtool.backbones.loading.examination import SHAPE_ERRORS
from uqtool.backbones.stages import Stage

FEWEST_CONVOLUTIONS = 3  # a transformer's stem gains nothing
TOLERANCE = 1e-4

Pair = tuple[Any, Any]  # a convolution and its batch norm


@torch.no_grad()
def speed_up_convolutions(backbone: Backbone, stages: Sequence[Stage]) -> None:
    """Fold batch norms into the convolutions before them, and keep the channels last in memory."""
    convolutions = [x for x in backbone.network.modules() if isinstance(x, nn.Conv2d)]
    if len(convolutions) < FEWEST_CONVOLUTIONS:
        return
    batch = backbone.probe_batch()

    def features() -> list[Tensor]:
        found = backbone(batch)
        return [found.last, *found.layers.values()]

    backbone.taps = plan_taps(stages, "image")
    expected, pairs = _run_finding_pairs(backbone.network, features)
    # A checkpoint may read any stage, and a convolution's output changes with the folding.
    read = {backbone.network.get_submodule(each.module) for each in stages}
    changes: list[Callable[[ExitStack], None]] = [
        lambda undo: _fold([each for each in pairs if each[0] not in read], undo),
        lambda undo: _channels_last(convolutions, undo),
    ]
    for change in changes:
        with ExitStack() as undo, suppress(*SHAPE_ERRORS):
            change(undo)
            gaps = (
                (a - b).abs().max() / b.abs().max()
                for a, b in zip(features(), expected, strict=True)
            )
            if all(gap <= TOLERANCE for gap in gaps):
                undo.pop_all()
    backbone.taps = ()


def _run_finding_pairs(network: nn.Module, run: Callable[[], Any]) -> tuple[Any, list[Pair]]:
    """Also return each plain convolution whose output a batch norm reads, if both run once."""
    pairs: list[Pair] = []
    outputs: dict[nn.Module, Tensor] = {}
    calls: Counter[nn.Module] = Counter()

    def watch(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls[module] += 1
        if isinstance(module, nn.Conv2d):
            outputs[module] = output
        else:
            pairs.extend((each, module) for each, x in outputs.items() if x is inputs[0])

    with ExitStack() as hooks:
        for module in network.modules():
            is_norm = type(module).__name__ in ("BatchNorm2d", "BatchNormAct2d")
            if type(module).__name__ in ("Conv2d", "Conv2dSame") or (
                is_norm and module.track_running_stats
            ):
                hooks.enter_context(module.register_forward_hook(watch))
        result = run()
    uses = Counter(each for pair in pairs for each in pair)
    return result, [pair for pair in pairs if all(calls[x] == uses[x] == 1 for x in pair)]


def _fold(pairs: list[Pair], undo: ExitStack) -> None:
    for convolution, norm in pairs:
        for name in ("weight", "bias"):
            undo.callback(setattr, convolution, name, getattr(convolution, name))
        convolution.weight, convolution.bias = fuse_conv_bn_weights(
            *(convolution.weight, convolution.bias, norm.running_mean, norm.running_var),
            *(norm.eps, norm.weight, norm.bias),
        )
        norm.forward = getattr(norm, "act", nn.Identity()).forward  # timm's hold their activation
        undo.callback(delattr, norm, "forward")


def _channels_last(convolutions: list[nn.Conv2d], undo: ExitStack) -> None:
    for each in convolutions:
        undo.callback(each.to, memory_format=torch.contiguous_format)
        each.to(memory_format=torch.channels_last)

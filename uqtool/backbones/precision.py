"""A network's arithmetic: how exact it is, keeping float32 whole, and rounding its weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from threading import Lock
from typing import Any

import torch
from torch import Tensor, nn

TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
ROUNDING = TOLERANCE | {torch.float32: 1e-4, torch.float64: 1e-4}

# torch's switches are shared by all threads, so the last pass to end puts them back.
_lock, _undo, _passes = Lock(), ExitStack(), 0


def agree(network: nn.Module, found: Tensor, expected: Tensor) -> bool:
    """Whether two outputs differ by no more than the network's rounding."""
    rounding = ROUNDING[next(network.parameters(), torch.zeros(())).dtype]
    return bool((found - expected).abs().max() <= rounding * expected.abs().max())


@contextmanager
def without_tf32() -> Iterator[None]:
    """By default, cuDNN rounds float32 to TF32, which has the digits of float16."""
    global _passes
    if torch.compiler.is_compiling():  # or exporting: a graph holds no such switch
        yield
        return
    with _lock:
        if not _passes:
            _switch_off(_undo)
        _passes += 1
    try:
        yield
    finally:
        with _lock:
            _passes -= 1
            if not _passes:
                _undo.close()


def _switch_off(undo: ExitStack) -> None:
    """torch has old switches and new ones, and refuses to read the old where the two differ."""
    backends: Any = torch.backends
    kernels = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul
    for each in kernels:
        undo.callback(_restore, each, each.fp32_precision)
    with suppress(RuntimeError):
        undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
        backends.cudnn.allow_tf32 = False
    with suppress(RuntimeError):
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    for each in kernels:
        each.fp32_precision = "ieee"


def _restore(kernel: Any, precision: str) -> None:
    kernel.fp32_precision = "none"  # to follow its backend's setting, if that is what it did
    if kernel.fp32_precision != precision:
        kernel.fp32_precision = precision


@torch.no_grad()
def round_weights(network: nn.Module, precision: str) -> None:
    """Round the weight matrices to `bfloat16` or `int8`. The arithmetic stays as it was."""
    embeddings = {layer.weight for layer in network.modules() if isinstance(layer, nn.Embedding)}
    # GPT-2's layers keep their outputs in columns, and each output gets a scale of its own.
    transposed = {x.weight for x in network.modules() if type(x).__name__ == "Conv1D"}
    for name, weight in network.named_parameters():
        if precision == "bfloat16":
            weight.copy_(weight.bfloat16())
        elif weight.dim() > 1 and name.endswith("weight") and weight not in embeddings:
            inputs = (0,) if weight in transposed else tuple(range(1, weight.dim()))
            largest = weight.abs().amax(dim=inputs, keepdim=True)
            step = largest.clamp_min(torch.finfo(weight.dtype).tiny * 127) / 127
            weight.copy_((weight / step).round() * step)

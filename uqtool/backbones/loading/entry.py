"""One entry point for every kind of model, whose failures become messages."""

from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from typing import TypeVar

import torch
from safetensors import SafetensorError

from uqtool.backbones.backbone import Backbone
from uqtool.backbones.loading.convolutions import speed_up_convolutions
from uqtool.backbones.loading.examination import examine, on_small_images
from uqtool.backbones.loading.linear_layers import speed_up_linear_layers
from uqtool.backbones.loading.locate import ModelFiles
from uqtool.backbones.spec import BackboneInfo, BackboneSpec, Runtime
from uqtool.errors import InputError, private
from uqtool.memory import is_out_of_memory

Module = TypeVar("Module", bound=torch.nn.Module)


@torch.inference_mode(False)  # finding the stages needs autograd
def load_backbone(
    spec: BackboneSpec, located: ModelFiles, runtime: Runtime
) -> tuple[Backbone, BackboneInfo]:
    # Made-up inputs examine the model as it was read: a small one in float32, on the CPU.
    with explaining_failure(spec), torch.random.fork_rng(devices=[]):
        if located.library == "timm":
            from uqtool.backbones.loading.timm_models import load_timm

            backbone = load_timm(spec, located)
        else:
            from uqtool.backbones.loading.transformers_models import load_transformers

            backbone = load_transformers(spec, located, runtime)
        with on_small_images(backbone.requires_grad_(False)):
            info = examine(backbone, located.modality)
            if located.modality == "image":
                speed_up_convolutions(backbone, info.stages)
    return placed(backbone, runtime), info


def placed(network: Module, runtime: Runtime) -> Module:
    """A quantised model was put on its device as it was read, and can be neither cast nor moved."""
    if any(getattr(part, "is_quantized", False) for part in network.modules()):
        return network
    speed_up_linear_layers(network)
    return narrow(network, getattr(torch, runtime.dtype)).to(runtime.device)


def narrow(network: Module, dtype: torch.dtype) -> Module:
    """Cast a network, but not its rotary frequencies, whose rounding grows with the position.

    Nor what `from_pretrained` would keep in float32, such as T5's layers that overflow float16.
    """
    if dtype == torch.float32:
        return network.to(dtype)
    kept = {id(each) for part in network.modules() for each in _kept_in_float32(part, dtype)}
    for name, values in [*network.named_parameters(), *network.named_buffers()]:
        if values.is_floating_point() and id(values) not in kept and not name.endswith("inv_freq"):
            values.data = values.data.to(dtype)
    return network


def _kept_in_float32(part: torch.nn.Module, dtype: torch.dtype) -> list[torch.Tensor]:
    if not hasattr(part, "base_model_prefix"):  # it is no model of transformers
        return []
    patterns = list(private(part, "_keep_in_fp32_modules_strict") or ())
    if dtype == torch.float16:
        patterns += private(part, "_keep_in_fp32_modules") or ()
    tensors = [*part.named_parameters(), *part.named_buffers()] if patterns else []
    return [x for name, x in tensors if any(fnmatch(name, f"*{each}*") for each in patterns)]


def refuse_idle_options(spec: BackboneSpec, located: ModelFiles) -> None:
    for option, value, applies in (
        ("--image-size", spec.image_size, located.modality == "image"),
        ("--max-length", spec.max_length, located.modality == "text"),
        ("--pooling", spec.pooling, located.library != "timm"),
    ):
        if value is not None and not applies:
            raise InputError(
                f"{option} does not apply to {spec.model}, a {located.library} {located.modality} "
                "model. Leave it out."
            )


@contextmanager
def explaining_failure(spec: BackboneSpec) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except SafetensorError as error:
        raise InputError(
            f"The weights of {spec.model} are damaged ({error}). Fetch or save them again."
        ) from error
    except Exception as error:  # each architecture has its own ways to refuse
        if is_out_of_memory(error):
            raise
        cause = " ".join(str(error).split())[:300]
        fix = "Leave --image-size out, or give" if spec.image_size else "Give"
        raise InputError(
            f"{spec.model} could not be loaded and run ({type(error).__name__}: {cause}). "
            f"{fix} its embeddings as --data."
        ) from error


def choose_device(wanted: str) -> str:
    if wanted == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = wanted.partition(":")
    present = (
        kind == "cuda" and (index or "0").isdigit() and int(index or 0) < torch.cuda.device_count()
    )
    if wanted != "cpu" and not present:
        raise InputError(
            f"--device {wanted} is not available: torch sees {torch.cuda.device_count()} CUDA "
            "devices. Use cpu, cuda, cuda:N or auto."
        )
    return wanted

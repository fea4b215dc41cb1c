"""Estimates of a fit's memory, so that one too large is refused before it starts."""

import os
from pathlib import Path

import torch

from uqtool.errors import InputError
from uqtool.heads.base import FitData
from uqtool.heads.core.chunks import CHUNK_ROWS
from uqtool.heads.core.folds import MOST_SCORED_ROWS

MOST_WEIGHTS = 25_000_000  # classes × width; ImageNet-21k on 1,024 features fits
KEPT_BYTES = 2**30  # of projected rows; the rest are projected again on every pass
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class TooLargeError(InputError):
    """The head would not fit in memory. `auto` passes over such a candidate."""


def linear_fit_bytes(rows: int, width: int, classes: int) -> int:
    """Estimate the peak of a linear head's fit, or of the baselines'. The features are extra."""
    solver = 280 * classes * width  # mostly L-BFGS's history
    basis = 32 * width * (min(rows, width) if classes else width)
    held_out = min(rows, MOST_SCORED_ROWS) * (48 * classes + 16 * width)
    chunk = 24 * min(rows, CHUNK_ROWS) * (width + classes)
    return solver + basis + held_out + chunk + min(4 * rows * width, KEPT_BYTES)


def check_linear_fit(data: FitData) -> None:
    rows, width = data.features.shape
    if data.classes * width > MOST_WEIGHTS:
        raise TooLargeError(
            f"{data.classes:,} classes on {width:,} features make {data.classes * width:,} "
            f"weights, and a head can have {MOST_WEIGHTS:,}. Check --label-column and --task, "
            "merge rare classes, or use a narrower model."
        )
    needed = linear_fit_bytes(rows, width, data.classes)
    require_memory(data, "A linear head", needed, "Use a narrower model, or a larger machine.")


def require_square_matrices(data: FitData, what: str, count: int) -> None:
    """Check room for so many float64 matrices of width × width, however few the rows are."""
    needed = 8 * count * data.features.shape[1] ** 2
    require_memory(data, what, needed, "Use --head vbll, or a narrower model.")


def require_memory(data: FitData, what: str, needed: int, advice: str) -> None:
    available = device_bytes(data.features.device)
    if available is not None and needed > available:
        rows, width = data.features.shape
        classes = f" and {data.classes:,} classes" if data.classifies else ""
        raise TooLargeError(
            f"{what} on {rows:,} rows of {width:,} features{classes} needs about "
            f"{needed / 1e9:,.1f} GB, and this device has {available / 1e9:,.1f} GB. {advice}"
        )


def device_bytes(device: torch.device) -> int | None:
    """Return the memory that a fit could have, where the system tells. A GPU cannot swap."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    if not hasattr(os, "sysconf"):
        return None
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:
        return min(installed, int(CONTAINER_LIMIT.read_text()))
    except (OSError, ValueError):  # no container, or one with no limit
        return installed

"""What a MODEL argument names, told without importing any library."""

import re
from pathlib import Path

from uqtool.errors import InputError


def find_model(model: str) -> Path | str:
    """Return a model's folder, or else its name on the Hub or in timm."""
    if (path := Path(model).expanduser()).is_dir():
        return path
    if path.is_file():
        raise InputError(
            f"{model} is a file. Give the model's folder; for a file of timm weights, give the "
            f"architecture as MODEL and add --weights {model}."
        )
    model = re.sub(r"^hf[-_]hub:", "", model)
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise InputError(f"There is no folder {model}. Give a folder, a Hub id or a timm name.")
    return model

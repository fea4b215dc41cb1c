"""Parts of transformers that are not public, and that a new version may therefore lack."""

from importlib.metadata import version
from typing import Any

from uqtool.errors import InputError

TESTED = ">=5.18,<=5.27.1"


def private(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError as error:
        raise InputError(
            f"uqtool needs {type(owner).__name__}.{name}, which transformers "
            f"{version('transformers')} lacks. Install a version that has it: "
            f"pip install 'transformers{TESTED}'."
        ) from error

"""Recipes: YAML files whose steps are commands, and whose keys are those commands' options."""

import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from uqtool.commands.run import parse
from uqtool.errors import InputError
from uqtool.options.commands import COMMANDS
from uqtool.options.values import DATA_OPTIONS, Several

LARGEST_RECIPE = 2**20  # bytes
DEEPEST = 20
MOST_VALUES = 100_000  # once every alias is expanded
SHAPE = "A recipe is `steps:` and then a list, each entry a command such as `- fit-head:`."


def read_recipe(path: Path) -> list[tuple[str, Any]]:
    """Return each step's command and options. Every step is checked before any can run."""
    content = _read(path)
    if isinstance(content, dict) and "steps" in map(_key, content):
        # Keys that start with x- are free, to hold anchors.
        keys = {_key(key): key for key in content if not _key(key).startswith("x-")}
        if len(keys) > 1:
            raise InputError(f"{path}: unknown key {min(keys.keys() - {'steps'})!r}. {SHAPE}")
        content = content[keys["steps"]]
    if isinstance(content, dict):
        content = [{command: options} for command, options in content.items()]
    if not content or not isinstance(content, list):
        raise InputError(f"{path} has no steps. {SHAPE}")
    steps = []
    for number, step in enumerate(content, start=1):
        try:
            steps.append(_step(step))
        except InputError as error:
            raise InputError(f"{path}, step {number}: {error}") from error
    return steps


def _step(step: Any) -> tuple[str, Any]:
    step = {step: None} if isinstance(step, str) else step
    if not isinstance(step, dict) or len(step) != 1:
        raise InputError("a step is one command, with its options indented further beneath it.")
    ((name, given),) = step.items()
    if (command := _key(name)) not in COMMANDS:
        raise InputError(f"there is no command {name!r}. Use one of: {', '.join(COMMANDS)}.")
    if not isinstance(given, dict | None):
        raise InputError(f"the options of {command} must be lines of `key: value`.")
    options: dict[str, Any] = {}
    for key, value in (given or {}).items():
        if (option := _key(key).replace("-", "_")) in options:
            raise InputError(f"{key!r} is given twice. Keep one.")
        if option in DATA_OPTIONS and isinstance(value, list):
            if not value or not all(isinstance(each, str) for each in value):
                raise InputError(f"{key!r} takes a name or a path, or a list of them.")
            value = Several(value)
        if option in (*DATA_OPTIONS, "model", "checkpoint") and isinstance(value, list | dict):
            raise InputError(f"{key!r} takes a name or a path.")
        options[option] = value
    return command, parse(command, options)


def _key(text: str) -> str:
    return re.sub(r"[\s_]+", "-", text.strip().lower()).removeprefix("--")


def _read(path: Path) -> Any:
    try:
        if path.stat().st_size > LARGEST_RECIPE:
            raise InputError(f"{path} is over {LARGEST_RECIPE:,} bytes. Split the recipe.")
        root = yaml.compose(path.read_bytes(), yaml.BaseLoader)
        return root and _value(path, root, 0, count(1))
    except RecursionError as error:
        raise InputError(
            f"{path} is nested over {DEEPEST} levels deep, or its aliases expand past "
            f"{MOST_VALUES:,} values. Write the steps out. {SHAPE}"
        ) from error
    except OSError as error:
        raise InputError(f"Cannot read the recipe {path}: {error.strerror}.") from error
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise InputError(f"{path} is not YAML in UTF-8, indented by spaces: {cause}") from error


def _value(path: Path, node: yaml.Node, depth: int, seen: Iterator[int]) -> Any:
    """Keep every scalar as text, so `no`, `007` and `1e-3` mean what their option takes."""
    if depth > DEEPEST or next(seen) > MOST_VALUES:
        raise RecursionError
    if isinstance(node, yaml.ScalarNode):
        return None if not node.style and node.value in ("", "~", "null") else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_value(path, each, depth + 1, seen) for each in node.value]
    own: dict[str, Any] = {}
    for key, each in node.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise InputError(f"{where}: a key must be plain text.")
        if key.value in own:
            raise InputError(f"{where}: {key.value!r} is given twice. Keep one, or use a list.")
        own[key.value] = _value(path, each, depth + 1, seen)
    merged = own.pop("<<", [])
    for inherited in merged if isinstance(merged, list) else [merged]:
        if not isinstance(inherited, dict):
            raise InputError(f"{path}: `<<` must name a block of `key: value` lines.")
        own = inherited | own
    return own

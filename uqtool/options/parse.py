"""Checking a command's options, whether they came from a shell, a recipe or Python."""

import difflib
import operator
import os
from collections.abc import Collection, Mapping
from dataclasses import MISSING, Field, fields
from functools import cache
from typing import Any, get_origin

from pydantic import ConfigDict, TypeAdapter, ValidationError

from uqtool.errors import InputError
from uqtool.messages import listing
from uqtool.options.commands import COMMANDS, LoadOptions
from uqtool.options.values import flag

LIMITS = {
    "least": ("at least", operator.ge),
    "above": ("above", operator.gt),
    "below": ("below", operator.lt),
}


def parse_options(command: str, given: Mapping[str, Any]) -> Any:
    """Return the command's options. Text is read as whatever type its option has."""
    kind = LoadOptions if command == "load" else COMMANDS[command]
    known = {each.name: each for each in fields(kind)}
    for name in given.keys() - known.keys():
        close = difflib.get_close_matches(name, known, n=1)
        hint = (
            f"Did you mean {flag(close[0])}?"
            if close
            else f"It takes {listing(map(flag, known), 60)}."
        )
        raise InputError(f"{command} has no option {flag(name)}. {hint}")
    values = {name: _value(known[name], v) for name, v in given.items() if v is not None}
    for name, each in known.items():
        if name not in values and each.default is MISSING and each.default_factory is MISSING:
            raise InputError(f"{command} needs {flag(name)}. {each.metadata['help']}")
    return kind(**values)


def refuse_given(options: Any, names: Collection[str], reason: str) -> None:
    """Refuse the first of these options that is not at its default."""
    for option in fields(options):
        given = getattr(options, option.name)
        if option.name in names and (hasattr(given, "shape") or given not in (option.default, [])):
            raise InputError(f"{flag(option.name)} {reason}. Leave it out.")


def _value(option: Field[Any], given: Any) -> Any:
    if get_origin(option.type) is list:
        if isinstance(given, Mapping):
            given = [_pair(str(name), _text_if_path(each)) for name, each in given.items()]
        given = [_text_if_path(each) for each in (given if _is_several(given) else [given])]
    kind: Any = option.type
    try:
        value = _validator(kind).validate_python(_text_if_path(given))
    except ValidationError as error:
        rule = error.errors()[0]["msg"].partition(", unable")[0].replace("Input should", "it must")
        raise InputError(f"{flag(option.name)} is {given!r}, but {rule}.") from None
    if isinstance(value, str) and not value and option.name != "prefix":
        raise InputError(f"{flag(option.name)} is empty. Give it a value, or leave it out.")
    if isinstance(given, bool) and not isinstance(value, bool):
        raise InputError(f"{flag(option.name)} is {given}, but it must be a number.")
    for rule, (words, holds) in LIMITS.items():
        limit = option.metadata.get(rule)
        if limit is not None and isinstance(value, int | float) and not holds(value, limit):
            raise InputError(f"{flag(option.name)} is {value}, but must be {words} {limit}.")
    return value


@cache
def _validator(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False))


def _is_several(given: Any) -> bool:
    """A tuple of arrays is one data set: its features and its labels."""
    is_data = isinstance(given, tuple) and any(hasattr(each, "shape") for each in given)
    return isinstance(given, list | tuple) and not is_data


def _pair(name: str, value: Any) -> Any:
    return f"{name}={value}" if isinstance(value, str | int | float) else {name: value}


def _text_if_path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value

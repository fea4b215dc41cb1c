"""A command's help: one screen of the usual options, or all of them in groups."""

import inspect
import shutil
import textwrap
from dataclasses import MISSING, Field, fields
from itertools import groupby
from typing import Any, Literal, get_args, get_origin

from uqtool.options.commands import COMMANDS
from uqtool.options.values import DATA_OPTIONS, DECISIONS, MAIN, flag

PANELS = (
    *(MAIN, DECISIONS, "Gates", "NVIB", "Data", "Answers", "Model", "Report", "Head"),
    *("Generation", "Running"),
)
LEADING = ("model", "checkpoint", "data", "out", "label_column", "input_column", "target_error")
USUAL = {  # beside the main ones
    "fit-head": ("task", "coverage"),
    "nvib-regularise": ("prior_data",),
    "evaluate": ("require", "baseline"),
    "update": ("require",),
    "predict": ("keep_column",),
    "select": ("classes",),
}
FEW_OPTIONS, INDENT, WIDEST = 8, 24, 100


def options_in_order(command: str) -> list[Field[Any]]:
    def place(option: Field[Any]) -> tuple[int, int]:
        return PANELS.index(option.metadata["panel"]), (*LEADING, option.name).index(option.name)

    return sorted(fields(COMMANDS[command]), key=place)


def choices_of(option: Field[Any]) -> list[str]:
    kinds = (option.type, *get_args(option.type))
    return [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]


def usage_of(option: Field[Any]) -> str:
    if option.metadata.get("argument"):
        return option.name.upper()
    kinds = (option.type, *get_args(option.type))
    value = "N" if int in kinds else "NUMBER" if float in kinds else "TEXT"
    value = "DATA" if option.name in DATA_OPTIONS else "NAME" if choices_of(option) else value
    value = "" if option.type is bool else option.metadata.get("metavar", value)
    return f"{flag(option.name)} {value}".strip()


def default_of(option: Field[Any]) -> Any:
    return None if any(option.default is x for x in (MISSING, False)) else option.default


def help_of(command: str, *, in_full: bool) -> str:
    options, width = options_in_order(command), min(shutil.get_terminal_size().columns, WIDEST)
    usual = [x for x in options if x.metadata["panel"] == MAIN or x.name in USUAL.get(command, ())]
    shown = options if in_full or len(options) <= FEW_OPTIONS else usual
    arguments = [
        usage_of(x) if x.default is MISSING else f"[{usage_of(x)}]"
        for x in options
        if x.metadata.get("argument") or x.default is x.default_factory is MISSING
    ]
    summary, _, example = (inspect.getdoc(COMMANDS[command]) or "").partition("\n\nExample: ")
    lines = [f"Usage: {' '.join(['uqtool', command, *arguments])} [OPTIONS]", ""]
    lines += [*textwrap.wrap(summary, width), f"  {example}"]
    for panel, group in groupby(shown, lambda x: x.metadata["panel"] if in_full else MAIN):
        lines += ["", f"{panel}:", *(line for each in group for line in _entry(each, width))]
    if hidden := len(options) - len(shown):
        lines.append(f"{'  --help-all':<{INDENT}}Show the other {hidden} options too.")
    return "\n".join(lines)


def _entry(option: Field[Any], width: int) -> list[str]:
    name, text = f"  {usage_of(option)}", option.metadata["help"]
    text += f" One of {', '.join(choices)}." if (choices := choices_of(option)) else ""
    text += "" if default_of(option) is None else f" Default: {option.default}."
    lines = textwrap.wrap(text, max(width - INDENT, 30), break_on_hyphens=False)
    first = name if len(name) >= INDENT else f"{name:<{INDENT}}{lines.pop(0)}"
    return [first, *(" " * INDENT + each for each in lines)]

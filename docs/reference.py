"""Prints docs/commands.md from the declarations that `--help` shows. Run `make docs`."""

import inspect
from collections.abc import Iterator
from dataclasses import MISSING, Field
from typing import Any, Literal, get_args, get_origin

from uqtool.cli.app import options_in_order, run_recipe
from uqtool.options.commands import COMMANDS
from uqtool.options.values import flag

HEADING = """# Commands

`make docs` generates this page from `--help`. Every option is also a key in a
[recipe](python.md#recipes) and, with underscores, a keyword in [Python](python.md).

Results go to stdout, and progress and warnings to stderr. Nothing prompts. The exit code is 0 when
done, 1 for an unexpected failure, 2 for bad usage or input, and 3 if a gate did not pass.
"""


def page() -> str:
    lines = [HEADING]
    for name, options in COMMANDS.items():
        lines += [*_about(name, options), "| Group | Option | Default | Meaning |"]
        lines += ["| --- | --- | --- | --- |", *map(_row, options_in_order(name)), ""]
    return "\n".join([*lines, *_about("run", run_recipe)])


def _about(name: str, documented: Any) -> Iterator[str]:
    summary, _, example = (inspect.getdoc(documented) or "").partition("\n\nExample: ")
    yield from (f"## {name}", "", summary, "", f"    {example}", "")


def _row(option: Field[Any]) -> str:
    about = option.metadata
    name = option.name.upper() if about.get("argument") else flag(option.name)
    usage = f"{name} {about.get('metavar', '')}".strip()
    kinds = (option.type, *get_args(option.type))
    choices = [f"`{c}`" for kind in kinds if get_origin(kind) is Literal for c in get_args(kind)]
    meaning = about["help"] + (f" One of {', '.join(choices)}." if choices else "")
    return f"| {about['panel']} | `{usage}` | {_default(option)} | {meaning} |"


def _default(option: Field[Any]) -> str:
    if option.default is MISSING:
        return "required" if option.default_factory is MISSING else ""
    return "" if option.default is None or option.default is False else f"`{option.default}`"


if __name__ == "__main__":
    print(page(), end="")

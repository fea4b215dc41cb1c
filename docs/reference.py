"""Prints docs/commands.md from the declarations that `--help` shows. Run `make docs`."""

import inspect
from collections.abc import Iterator
from dataclasses import MISSING, Field
from typing import Any

from uqtool.cli.app import run_recipe
from uqtool.cli.help import choices_of, default_of, options_in_order, usage_of
from uqtool.options.commands import COMMANDS

HEADING = """# Commands

`make docs` generates this page from `--help-all`. Every option is also a key in a
[recipe](python.md#recipes) and, with underscores, a keyword in [Python](python.md).

Results go to stdout, and progress and warnings to stderr. Nothing prompts. The exit code is 0 when
done, 1 for an unexpected failure, 2 for bad usage or input, and 3 if a gate did not pass.
"""


def page() -> str:
    """An option that several commands share is described under the first, and named after that."""
    lines, described = [HEADING], set()
    for name, options in COMMANDS.items():
        rows = {_row(each): each for each in options_in_order(name)}
        lines += _about(name, options)
        if own := [each for each in rows if each not in described]:
            lines += ["| Option | Meaning |", "| --- | --- |", *own, ""]
        if shared := [f"`{usage_of(x).split()[0]}`" for row, x in rows.items() if row in described]:
            lines += [f"As above: {', '.join(shared)}.", ""]
        described |= rows.keys()
    return "\n".join([*lines, *_about("run", run_recipe)])


def _about(name: str, documented: Any) -> Iterator[str]:
    summary, _, example = (inspect.getdoc(documented) or "").partition("\n\nExample: ")
    yield from (f"## {name}", "", summary, "", f"    {example}", "")


def _row(option: Field[Any]) -> str:
    choices = ", ".join(f"`{each}`" for each in choices_of(option))
    meaning = option.metadata["help"] + (f" One of {choices}." if choices else "")
    meaning += " Required." if option.default is option.default_factory is MISSING else ""
    meaning += "" if default_of(option) is None else f" Default: `{option.default}`."
    usage = usage_of(option).replace("|", r"\|")
    return f"| `{usage}` | {meaning} |"


if __name__ == "__main__":
    print(page(), end="")

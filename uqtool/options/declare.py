"""How an option is declared: as a dataclass field that holds its help and its limits."""

from dataclasses import field
from typing import Any

INPUT, MODEL, REPORT, GATES = "Data", "Model", "Report", "Gates"
HEAD, GENERATION, RUNNING, MAIN = "Head", "Generation", "Running", "Options"
DECISIONS, ANSWERS = "Decisions", "Answers"


def option(default: Any, text: str, panel: str = MAIN, **rules: Any) -> Any:
    """`rules` may hold `metavar`, `argument`, and the limits `least`, `above` and `below`."""
    metadata = {"help": text, "panel": panel, **rules}
    if isinstance(default, list):
        return field(default_factory=list, metadata=metadata)
    return field(default=default, metadata=metadata)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")

"""Lists and objects in a cell: the text that a CSV file makes of them, and paths into them."""

import ast
import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import pyarrow as pa

from uqtool.data.names import normalise_name

MOST_STEPS, MOST_KEYS = 8, 50  # of a path that is found unasked, and of an object on its way
MANY_KEYS = 500
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ITEM = re.compile(rf"{_QUOTED}|[^\s,'\"]+")


def follow(cell: Any, steps: Sequence[str]) -> Any:
    """Return what a path leads to, or None. A name, taken in a list, is taken in each item."""
    if not steps:
        return cell
    if isinstance(cell := opened(cell), dict):
        values = {normalise_name(str(key)): value for key, value in cell.items()}
        for count in range(len(steps), 0, -1):  # a key may hold a dot itself
            if (key := normalise_name(".".join(steps[:count]))) in values:
                return follow(values[key], steps[count:])
    elif isinstance(cell, list) and re.fullmatch(r"-?\d{1,9}", steps[0]):
        place = int(steps[0])
        return follow(cell[place], steps[1:]) if -len(cell) <= place < len(cell) else None
    elif isinstance(cell, list):
        return [found for each in cell if (found := follow(each, steps)) is not None] or None
    return None


def paths_in(cells: list[Any], path: str, is_whole: bool = True) -> Iterator[tuple[str, bool]]:
    """Yield the paths into objects, and whether each passes over no other item of a list."""
    objects = [cell for cell in cells if isinstance(cell, dict)]
    lists = [cell for cell in cells if isinstance(cell, list) and cell]
    if path.count(".") >= MOST_STEPS:
        return
    for key in [*dict.fromkeys(key for each in objects for key in each)][:MOST_KEYS]:
        values = [each[key] for each in objects if each.get(key) is not None]
        if values and not isinstance(values[0], dict):
            yield f"{path}.{key}", is_whole
        yield from paths_in(values, f"{path}.{key}", is_whole)
    if lists and isinstance(lists[0][0], dict):
        is_whole = is_whole and max(map(len, lists)) == 1
        yield from paths_in([each[0] for each in lists], f"{path}.0", is_whole)


def only_item(cell: Any) -> Any:
    """A list of one value is that value."""
    return only_item(cell[0]) if isinstance(cell, list) and len(cell) == 1 else cell


def listed(cell: Any) -> Any:
    """Return an object's labels: its one list, or its keys that are 1. Any other cell stays."""
    if not isinstance(cell := opened(cell), dict):
        return cell
    values = [each for each in cell.values() if each is not None]
    if len(values) == 1 and isinstance(values[0], list):
        return values[0]
    return [key for key in cell if cell[key]] if all(x in (0, 1) for x in values) else cell


def opened(cell: Any) -> Any:
    """Return the list or the object that a text spells, or else the cell."""
    found = parsed(cell.strip()) if isinstance(cell, str) else ...
    return cell if found is ... else found


def is_bracketed(text: str) -> bool:
    """`[INFO] it ran [ok]` is a text, as its first bracket closes before its end."""
    if text[:1] + text[-1:] not in ("[]", "{}"):
        return False
    return not re.match(r"[^\[{]*[]}]", re.sub(_QUOTED, "", text[1:-1]))


def parsed(text: str) -> Any:
    """Return an ellipsis for what is no list or object."""
    if not is_bracketed(text):
        return ...
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    try:
        if "{" in (bare := re.sub(_QUOTED, "", text[1:-1])) or "[" in bare or ":" in bare:
            return ast.literal_eval(text)
        if "..." in bare:  # numpy has left some out
            return ...
        if "," in bare and not re.search(_QUOTED, text):
            return [each.strip() for each in text[1:-1].split(",") if each.strip()]
        # numpy writes no commas, and Python would join its strings into one.
        items = _ITEM.findall(text[1:-1])
        return [ast.literal_eval(each) if each[0] in "'\"" else each for each in items]
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ...


def to_array(values: list[Any]) -> pa.Array:
    """Return the values under one type; where they have several, as text."""
    values = [None if isinstance(each, float) and math.isnan(each) else each for each in values]
    keys = {key for each in values[:MOST_KEYS] for key in _keys_in(each)}
    # Where keys are data, such as tokens, Arrow would give every row all of them, in one order.
    if len(keys) < MANY_KEYS and not ("logprob" in keys and any(map(str.isdigit, keys))):
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            return pa.array(values)
    return pa.array([None if each is None else encodable(spelt(each)) for each in values])


def _keys_in(value: Any, depth: int = 0) -> Iterator[str]:
    if isinstance(value, dict):
        yield from map(str, value)
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    for each in islice(inner, MOST_KEYS) if depth < MOST_STEPS else ():
        yield from _keys_in(each, depth + 1)


def spelt(value: Any) -> str:
    is_nested = isinstance(value, list | dict)
    return json.dumps(value, ensure_ascii=False, default=str) if is_nested else str(value)


def encodable(text: str) -> str:
    """Replace half a surrogate pair, which JSON allows and UTF-8 does not."""
    return text.encode(errors="replace").decode()

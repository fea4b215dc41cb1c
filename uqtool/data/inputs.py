"""What a model reads: images, sounds and texts, decoded one at a time, or rows of numbers."""

import hashlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from uqtool.data.labels import cell_text
from uqtool.data.media import NamedFiles, decode_image, decode_sound
from uqtool.data.nested import only_item
from uqtool.data.table import Table, is_list
from uqtool.errors import InputError, UnreadableRowsError
from uqtool.options.values import Modality

SEARCH_SECONDS = 10.0  # for further unreadable files, once one is found

Digests = NDArray[np.bytes_]  # 16 bytes for each row, which stand for its content


def digest_all(contents: Iterable[bytes]) -> Digests:
    return np.array([hashlib.sha256(content).digest()[:16] for content in contents], dtype="S16")


@dataclass(frozen=True)
class Items:
    modality: Modality
    count: int
    raw: Callable[[int], Any]  # a path, bytes or an object in memory; for text, a tuple of strings
    where: Callable[[int], str]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, position: int) -> Any:
        with self._naming_the_others(position):
            return self._decoded(position)

    def unreadable(self, start: int = 0, seconds: float = math.inf) -> dict[int, str]:
        """Try each row from `start` on, for at most so long, and return what is wrong with any."""
        problems, deadline = {}, time.monotonic() + seconds
        for position in chain(range(start, self.count), range(start)):
            try:
                self._decoded(position)
            except InputError as error:
                problems[position] = str(error)
            if time.monotonic() > deadline:
                break
        return problems

    @contextmanager
    def _naming_the_others(self, position: int) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            problems = self.unreadable(position, SEARCH_SECONDS) | {position: str(error)}
            raise UnreadableRowsError(dict(sorted(problems.items()))) from error

    def _decoded(self, position: int) -> Any:
        raw = self.raw(position)
        where = str(raw) if isinstance(raw, Path) else self.where(position)
        if self.modality == "image":
            return decode_image(raw, where)
        return decode_sound(raw, where) if self.modality == "audio" else raw

    @cached_property
    def digests(self) -> Digests:
        return digest_all(map(self._content, range(self.count)))

    def take(self, positions: Sequence[int] | NDArray[np.int64] | slice) -> "Items":
        rows = range(self.count)[positions] if isinstance(positions, slice) else positions
        taken = Items(
            self.modality,
            len(rows),
            lambda index: self.raw(int(rows[index])),
            lambda index: self.where(int(rows[index])),
        )
        if "digests" in vars(self) and len(rows):  # or every file would be read again
            vars(taken)["digests"] = self.digests[positions]
        return taken

    def shown(self, position: int) -> str:
        """Return a row that is no image or sound, as a person would read it."""
        return " ‖ ".join(self[position]) if self.modality == "text" else str(self[position])

    def texts(self) -> list[str]:
        texts = [" ".join(self[row]) for row in range(len(self))]
        if "" in texts:
            raise InputError(f"{self.where(texts.index(''))} is empty. Give it some text.")
        return texts

    def _content(self, position: int) -> bytes:
        with self._naming_the_others(position):
            return self._bytes(position)

    def _bytes(self, position: int) -> bytes:
        raw = self.raw(position)
        if self.modality == "text":
            return "\0".join(raw).encode(errors="replace")
        if self.modality not in ("image", "audio"):
            return ascii(tuple(raw)).encode()
        if isinstance(raw, Path):
            try:
                return raw.read_bytes()
            except OSError as error:
                raise InputError(
                    f"{self.where(position)}: cannot read {raw} ({error.strerror}). "
                    "A relative path starts from the folder that holds the table."
                ) from error
        if isinstance(raw, bytes):
            return raw
        decoded = self._decoded(position)
        if isinstance(decoded, Image.Image):
            return f"{decoded.size}".encode() + decoded.tobytes()
        return f"{decoded.rate}".encode() + decoded.samples.tobytes()


@dataclass(frozen=True)
class Vectors:
    values: NDArray[np.floating[Any]]  # (rows, columns)
    are_scores: bool = False  # a model's, which unrelated rows may well share
    # A table keeps one number a cell, as its one-hot features may be hundreds of times wider.
    expand: Callable[[NDArray[np.floating[Any]]], NDArray[np.floating[Any]]] | None = None
    dates: Sequence[int] = ()  # columns: their parts recur, but a later date makes another row

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def matrix(self) -> NDArray[np.floating[Any]]:  # (rows, width)
        return self.values if self.expand is None else self.expand(self.values)

    @cached_property
    def digests(self) -> Digests:
        dates = self.values[:, list(self.dates)]
        rows = zip(self.matrix, dates, strict=True)
        return digest_all(row.tobytes() + when.tobytes() for row, when in rows)

    def take(self, positions: NDArray[np.int64] | slice) -> "Vectors":
        return replace(self, values=self.values[positions])


Inputs = Items | Vectors


def join(parts: Sequence[Inputs]) -> Inputs:
    if len(parts) == 1:
        return parts[0]
    if vectors := [part for part in parts if isinstance(part, Vectors)]:
        return replace(vectors[0], values=np.concatenate([part.values for part in vectors]))
    items = [part for part in parts if isinstance(part, Items)]
    owners = [(part, position) for part in items for position in range(len(part))]
    return Items(
        items[0].modality,
        len(owners),
        lambda index: owners[index][0].raw(owners[index][1]),
        lambda index: owners[index][0].where(owners[index][1]),
    )


def media_items(table: Table, column: str, modality: Modality) -> Items:
    files = {id(part): NamedFiles(part, modality) for part in table.parts or [table]}

    def raw(position: int) -> Path | bytes:
        cell, part = table.cell(column, position), table.origin(position)[0]
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, bytes):
            return cell
        if isinstance(cell, str) and part.is_listing:
            return Path(cell)
        if isinstance(cell, list) or not (name := cell_text(cell)):
            raise InputError(
                f"{table.where(position)}: {column!r} holds no {modality} and no path. Fill the "
                "cell, or choose another column with --input-column."
            )
        return files[id(part)].find(name, table.where(position))

    return Items(modality, len(table), raw, table.where)


def text_items(table: Table, columns: Sequence[str]) -> Items:
    texts = [read_texts(table, column) for column in columns]
    return Items("text", len(table), lambda row: tuple(each[row] for each in texts), table.where)


def read_texts(table: Table, column: str) -> list[str]:
    cells = table.column(column).to_pylist()
    cells = [*map(only_item, cells)] if is_list(table.type(column)) else cells
    table.refuse_where(
        [x is None or x != x or isinstance(x, bytes | list | dict) for x in cells],  # NaN too
        f"{column!r} holds no text. Fill the cell, delete the row, or choose another column with "
        "--input-column.",
    )
    return [str(cell).strip() for cell in cells]


def items_in_memory(objects: Sequence[Any], modality: Modality, texts: int | None = None) -> Items:
    """`texts` is how many each row must have, if that is known."""

    def raw(position: int) -> Any:
        item = objects[position]
        if modality != "text":
            return Path(item) if isinstance(item, str) else item
        parts = tuple(item) if isinstance(item, tuple | list) else (item,)
        if len(parts) > 2 or not all(isinstance(part, str) for part in parts):
            raise InputError(
                f"Input {position} is a {type(item).__name__}. This model reads strings, or pairs."
            )
        if len(parts) != (texts or len(parts)):
            wanted = "a pair of texts" if texts == 2 else "one text"
            raise InputError(f"The model was fitted on {wanted} for each row. Pass each input so.")
        return tuple(part.strip() for part in parts)

    return Items(modality, len(objects), raw, lambda position: f"input {position}")

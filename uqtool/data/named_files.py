"""Finding the images or sounds that a table names by an id, with no folder or no extension."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from uqtool.data.labels import cell_text
from uqtool.data.media import modality_of
from uqtool.data.names import SPLIT_NAMES, is_hidden
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.messages import listing, note
from uqtool.options.values import Modality

DEEPEST = 3  # folders below the table's
MOST_ENTRIES = 5_000_000
SAMPLE_CELLS = 9


class NamedFiles:
    """A cell is a path from the table's folder or, failing that, the end of one."""

    def __init__(self, table: Table, modality: Modality) -> None:
        self.table, self.modality = table, modality

    def named_by(self, column: str) -> bool:
        if self.table.type(column).num_fields:
            return False
        cells = [self.table.cell(column, row) for row in range(min(len(self.table), SAMPLE_CELLS))]
        names = {name for cell in cells if (name := cell_text(cell))}
        # Classes recur, and a few of them may well be the names of files.
        found = [name for name in names if self._candidates(name)]
        return (
            2 * len(found) > len(cells)
            and len(self.table.column(column).unique()) > len(self.table) / 20
        )

    def find(self, cell: str, where: str) -> Path:
        direct = self.table.folder / cell.strip().replace("\\", "/")
        if os.path.isfile(direct) or not (found := self._candidates(cell)):  # noqa: PTH113
            return direct
        if len(found) > 1:
            raise InputError(
                f"{where}: {cell!r} could mean {listing(found, 3)}. Write its folder and its "
                "extension in the cell."
            )
        top = found[0].relative_to(self.table.folder).parts[:-1][:1]
        note(
            f"{self.table.name}: its files were found by their names.",
            cells=f"The first is in {self.table.folder.joinpath(*top)}.",
        )
        return found[0]

    def _candidates(self, cell: str) -> Sequence[Path]:
        *folders, name = cell.strip().replace("\\", "/").split("/")
        found = self._index.get(name) or self._index.get(_unpadded(name)) or []
        return [
            file
            for file in found
            if not folders or [*file.parts[-len(folders) - 1 : -1]] == folders
        ]

    @cached_property
    def _index(self) -> dict[str, list[Path]]:
        """Every split may have a 1.jpg, so train.csv looks only in a folder of its own split."""
        files = [] if self.table.file is None else self._files()
        own = _splits_in(self.table.file.stem if self.table.file else "")
        is_own = {
            folder: bool(own & _splits_in(str(folder.relative_to(self.table.folder))))
            for folder in {file.parent for file in files}
        }
        index = defaultdict(list)
        for file in [file for file in files if is_own[file.parent]] or files:
            for key in {file.name, file.stem, _unpadded(file.stem)}:
                index[key].append(file)
        return index

    def _files(self) -> list[Path]:
        files, entries = [], 0
        for place, folders, names in os.walk(self.table.folder, followlinks=True):
            depth = len(Path(place).relative_to(self.table.folder).parts)
            folders[:] = [each for each in folders if depth < DEEPEST and not is_hidden(each)]
            wanted = (n for n in names if modality_of(n) == self.modality and not is_hidden(n))
            files += [Path(place, name) for name in wanted]
            if (entries := entries + len(names) + len(folders)) > MOST_ENTRIES:
                raise InputError(
                    f"{self.table.folder} holds over {MOST_ENTRIES:,} files, too many to search. "
                    f"Write whole paths in {self.table.name}."
                )
        return sorted(files)


def _unpadded(name: str) -> str:
    """Spreadsheets drop leading zeros. The slash keeps the result apart from every real name."""
    return f"/{name.lstrip('0')}"


def _splits_in(name: str) -> set[str]:
    return {SPLIT_NAMES[w] for w in re.findall("[a-z]+", name.lower()) if w in SPLIT_NAMES}

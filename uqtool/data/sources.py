"""From what the user gave as data to named splits of rows."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from uqtool.data.joining import joined
from uqtool.data.media import modality_of
from uqtool.data.names import SPLIT_NAMES, split_name
from uqtool.data.readers.arrow import from_dataset, read_arrays, read_parquet
from uqtool.data.readers.conll import by_sentence
from uqtool.data.readers.delimited import read_delimited
from uqtool.data.readers.folders import read_folder, table_of_files, visible
from uqtool.data.readers.named import digits_splits, hub_splits
from uqtool.data.readers.objects import table_in_memory
from uqtool.data.readers.records import read_records
from uqtool.data.readers.sheets import read_sheets, table_from_sheet
from uqtool.data.rounds import without_apostrophes
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.messages import listing, note
from uqtool.options.tasks import TASKS
from uqtool.options.values import Decimal, Several
from uqtool.storage.places import (
    ARRAYS,
    DELIMITED,
    RECORDS,
    TABLE_SUFFIXES,
    find_data,
    paths_in,
    without_split,
)

WHOLE = "all"  # the one split of a source that has none

SHARD = r"-\d+(-of-\d+.*)?$|^(part-\d+.*|\d+)$"  # what sets the files of one split apart

SplitReaders = dict[str, Callable[[], Table]]
T = TypeVar("T")


@dataclass(frozen=True)
class Source:
    name: str  # for the report
    address: str | None  # opens it again from any folder; None for data in memory
    splits: SplitReaders
    addresses: tuple[str, ...] = ()  # in place of `address`, where several sources were joined

    def changed(self, change: Callable[[Table], Table]) -> "Source":
        return replace(self, splits=_cached(self.splits, lambda read: change(read())))

    def scored_split(self) -> str:
        """Return the split to score or predict, where none was named."""
        for split in ("test", "validation"):
            if split in self.splits:
                return split
        if len(self.splits) > 1:
            raise InputError(
                f"{self.name} has no test split. Name one of {listing(self.splits)}, "
                f"as in {self.address or self.name}:{next(iter(self.splits))}."
            )
        return next(iter(self.splits))

    def scored_table(self) -> Table:
        split = self.scored_split()
        if len(self.splits) > 1:
            note(f"{self.name}: using the split {split} (name another as DATA:SPLIT).")
        return self.splits[split]()


@dataclass(frozen=True, kw_only=True)
class Reader:
    """Opens sources with the user's settings for text files."""

    encoding: str | None = None
    decimal: Decimal | None = None

    def open(self, data: Any, *, fitting: bool = False) -> Source:
        """`fitting` keeps the splits of several sources, of which else only the scored are read."""
        if _are_places(data):
            return _joined([self.open(each) for each in data], fitting=fitting)
        if not isinstance(data, str | os.PathLike):
            return self._in_memory(data)
        with _naming_system_errors():
            place, split = without_split(os.fspath(data))
            source = self._find(place, split)
        if split is None:
            # Beside `all` stand either the other sheets of a workbook, or real splits.
            splits = source.splits
            if WHOLE in splits and "train" in splits and len(splits) > 2:
                return replace(source, splits={k: v for k, v in splits.items() if k != WHOLE})
            return replace(source, splits={WHOLE: splits[WHOLE]}) if WHOLE in splits else source
        if (key := split_name(split)) not in source.splits:
            raise InputError(
                f"{place} has no split {split!r}. "
                + (f"Its splits are {listing(source.splits)}." if len(source.splits) > 1 else "")
                + (" Leave the split out." if len(source.splits) == 1 else "")
            )
        name = f"{source.name}:{split}"
        return Source(name, f"{source.address}:{split}", {key: source.splits[key]})

    def _find(self, place: str, split: str | None) -> Source:
        name = address = place
        if (path := find_data(place)) is not None:
            splits = self._layout(path) or (self._folder if path.is_dir() else self._file)(path)
            path = path.resolve()
            name, address = path.name if path.is_dir() else path.stem, str(path)
        elif place == "digits":
            splits = digits_splits()
        else:
            splits = _by_split(place, hub_splits(place, split).items())
        return Source(name, address, _cached(splits, partial(_prepared, decimal=self.decimal)))

    def _layout(self, path: Path) -> SplitReaders | None:
        """A task reads its own formats with `open_layout`, in a module `files` of its folder."""
        if not path.is_dir() and path.suffix.lower() in (".parquet", ".csv", ".xlsx", *ARRAYS):
            return None
        for package in dict.fromkeys(each.rpartition(".")[0] for each in TASKS.values()):
            if find_spec(f"{package}.files") and (
                found := import_module(f"{package}.files").open_layout(path, self)
            ):
                return found
        return None

    def _file(self, path: Path) -> SplitReaders:
        if path.suffix.lower() != ".xlsx":
            return {WHOLE: partial(self.table, [path])}
        sheets = read_sheets(path)
        read = partial(table_from_sheet, path)
        splits: SplitReaders = _by_split(path, ((t, partial(read, t, sheets[t])) for t in sheets))
        if "train" in splits and len(splits) > 1:
            return splits
        largest = max(sheets, key=lambda title: sum(line.filled for line in sheets[title]))

        def read_largest() -> Table:
            if len(sheets) > 1:
                note(f"{path}: using the largest sheet, {largest} (name another as FILE:SHEET).")
            return read(largest, sheets[largest])

        return {WHOLE: read_largest, **splits}

    def table(self, paths: list[Path]) -> Table:
        """Read one file, or one split's shards, whatever layout they are a part of."""
        return replace(self._read(paths), file=paths[0])

    def _read(self, paths: list[Path]) -> Table:
        path, suffix = paths[0], paths[0].suffix.lower()
        if all(each.suffix.lower() == ".parquet" for each in paths):
            return read_parquet(paths)
        if len(paths) > 1:
            raise InputError(f"{listing(paths)} all look like one split. Pass the right file.")
        if suffix in DELIMITED or suffix == ".txt":
            return read_delimited(path, self.encoding)
        if suffix in RECORDS:
            return read_records(path, self.encoding)
        if suffix in ARRAYS:
            return read_arrays(path)
        if suffix == ".xlsx":
            return self.open(path).scored_table()
        if modality_of(path.name):
            return table_of_files(path.parent, paths, self.encoding)
        raise InputError(
            f"{path}: uqtool does not read {suffix or 'files with no extension'}. "
            f"Save it as one of {', '.join(TABLE_SUFFIXES)}."
        )

    def _folder(self, folder: Path) -> SplitReaders:
        if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
            return self._saved_dataset(folder)
        entries = visible(folder)
        subfolders = [each for each in entries if each.is_dir()]
        tables: dict[str, list[Path]] = defaultdict(list)
        for file in entries:
            if file.is_file() and file.suffix.lower() in TABLE_SUFFIXES:
                tables[split_name(re.sub(SHARD, "", file.stem))].append(file)
        from_files: SplitReaders = {
            name: partial(self.table, files) for name, files in tables.items()
        }

        if tables.keys() & SPLIT_NAMES.values():
            return from_files
        if _are_splits({split_name(each.name) for each in subfolders}):
            note(
                f"{folder}: {listing(each.name for each in subfolders)} are splits, not "
                f"classes. To use one alone, pass its path, such as {subfolders[0]}."
            )
            return _by_split(folder, ((f.name, partial(self._split_folder, f)) for f in subfolders))
        has_media = any(modality_of(file.name) in ("image", "audio") for file in entries)
        if len(subfolders) == 1 and not tables and not has_media and _holds_data(subfolders[0]):
            note(f"{folder}: reading its only subfolder, {subfolders[0].name}.")
            return self._folder(subfolders[0])
        if tables and not subfolders and not has_media:
            if len(tables) > 1:
                raise InputError(
                    f"{folder} holds several tables ({listing(f[0].name for f in tables.values())})"
                    ". Pass one of them, or name them train, validation and test."
                )
            return {WHOLE: from_files.popitem()[1]}
        return {WHOLE: partial(read_folder, folder, self.encoding, lambda file: self.table([file]))}

    def _split_folder(self, folder: Path) -> Table:
        return self.open(folder).scored_table()

    def _saved_dataset(self, folder: Path) -> SplitReaders:
        import datasets

        try:
            saved = datasets.load_from_disk(folder)
        except (OSError, ValueError, KeyError) as error:
            raise InputError(
                f"{folder} is not a whole saved data set ({error}). Save it again."
            ) from error
        splits = saved if isinstance(saved, Mapping) else {WHOLE: saved}
        named = ((n, partial(from_dataset, f"{folder}:{n}", rows)) for n, rows in splits.items())
        return _by_split(folder, named)

    def _in_memory(self, data: Any) -> Source:
        is_splits = isinstance(data, Mapping) and any(str(key) in SPLIT_NAMES for key in data)
        parts = data if is_splits else {WHOLE: data}
        splits: SplitReaders = {
            split_name(name): partial(table_in_memory, f"data[{name}]" if is_splits else "data", p)
            for name, p in parts.items()
        }
        return Source("data", None, _cached(splits, _prepared))


def _are_places(data: Any) -> bool:
    """Any other list holds rows: texts, records or the paths of images."""
    if isinstance(data, Several):
        return True
    return (
        isinstance(data, list)
        and all(isinstance(each, str | os.PathLike) for each in data)
        and any(
            path.is_dir() or path.suffix.lower() in TABLE_SUFFIXES for path in paths_in(data[:1])
        )
    )


def _joined(sources: list[Source], *, fitting: bool) -> Source:
    if len(sources) == 1:
        return sources[0]
    addresses = tuple(str(each.address) for each in sources)
    if len(set(addresses)) < len(sources):
        raise InputError(f"{max(addresses, key=addresses.count)} is given twice. Give it once.")
    parts: dict[str, list[Callable[[], Table]]] = defaultdict(list)
    keeps_splits = fitting and any(len(each.splits) > 1 for each in sources)
    for source in sources:
        if keeps_splits and len(source.splits) > 1:
            for name, read in source.splits.items():
                parts[name].append(read)
        else:  # new labels join the rows to fit on
            parts["train" if keeps_splits else WHOLE].append(source.scored_table)
    splits = _cached(parts, lambda reads: _prepared(lambda: joined([read() for read in reads])))
    return Source("+".join(each.name for each in sources), None, splits, addresses)


def _by_split(place: object, named: Iterable[tuple[str, T]]) -> dict[str, T]:
    splits: dict[str, T] = {}
    for name, value in named:
        if splits.setdefault(key := split_name(name), value) is not value:
            raise InputError(f"{place}: two names mean the split {key}. Rename {name!r}.")
    return splits


def _are_splits(names: set[str]) -> bool:
    """A folder called train, alone among others, is the class of that vehicle."""
    known = names & set(SPLIT_NAMES.values())
    return bool(known) and (known == names or ("train" in known and len(known) > 1))


def _holds_data(folder: Path) -> bool:
    """Return whether a folder wraps a whole source, as unpacking an archive leaves one."""
    entries = visible(folder)
    if folder.is_symlink() or any(modality_of(each.name) for each in entries):
        return False
    return any(each.is_dir() or each.suffix.lower() in TABLE_SUFFIXES for each in entries)


@contextmanager
def _naming_system_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"The data cannot be read ({error}). Check the path, its permissions and the disk."
        ) from error


@_naming_system_errors()
def _prepared(read: Callable[[], Table], decimal: Decimal | None = None) -> Table:
    """Read a table, and do what every source needs. `decimal` is the user's, for files."""
    table = by_sentence(without_apostrophes(read()))
    return replace(table, decimal=decimal) if decimal else table


def _cached(splits: Mapping[str, T], read: Callable[[T], Table]) -> SplitReaders:
    """Each split is read when it is first needed, and only once."""
    return {name: cache(partial(read, each)) for name, each in splits.items()}

"""Folders of images, sound or text: loose, or with one subfolder for each class."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from uqtool.data.media import modality_of
from uqtool.data.readers.delimited import read_text
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.messages import listing, warn

SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}
LISTS_OF_FILES = (".csv", ".tsv", ".jsonl", ".xlsx")


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in SYSTEM_FILES


def visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_hidden(path.name))


def read_folder(folder: Path, encoding: str | None) -> Table:
    files = list(_walk(folder, ()))
    kinds = Counter(kind for file in files if (kind := modality_of(file.name)))
    if len(kinds) > 1:
        del kinds["text"]  # captions and licences lie beside images
    if not kinds:
        raise InputError(
            f"{folder} holds no images, sound, .txt files or tables"
            + (f", only {listing((file.name for file in files), 4)}." if files else ".")
            + " Pass a folder with one subfolder for each class, or a table file."
        )
    modality = kinds.most_common(1)[0][0]
    kept = [file for file in files if modality_of(file.name) == modality]
    if skipped := [file for file in files if modality_of(file.name) != modality]:
        tables = [file for file in skipped if file.suffix.lower() in LISTS_OF_FILES]
        warn(
            f"{folder}: skipped, as not {modality} files: {listing(skipped, 4)}."
            + (f" If {tables[0]} holds the paths and labels, pass it instead." if tables else "")
        )
    return table_of_files(folder, kept, encoding)


def table_of_files(folder: Path, files: list[Path], encoding: str | None) -> Table:
    columns: dict[str, list[str | None]] = {"path": [str(file) for file in files]}
    modality = modality_of(files[0].name)
    if modality == "text":
        columns["text"] = [read_text(file, encoding) for file in files]
    parts = [file.relative_to(folder).parts for file in files]
    if any(len(each) > 1 for each in parts):
        columns["label"] = [each[0] if len(each) > 1 else None for each in parts]
    media = {} if modality == "text" else {"path": modality}
    try:
        arrow = pa.table(columns)
    except UnicodeEncodeError as error:
        raise InputError(f"The name {error.object!r} is not UTF-8. Rename the file.") from error
    return Table.of(str(folder), arrow, media=media, is_listing=True)


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    above = (*above, folder.resolve())
    for entry in visible(folder):
        if not entry.is_dir():
            yield entry
        # A link to a folder above would be walked for ever.
        elif not any(each.is_relative_to(entry.resolve()) for each in above):
            yield from _walk(entry, above)

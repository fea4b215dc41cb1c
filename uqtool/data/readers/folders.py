"""Folders of images, sound or text: loose, or with one subfolder for each class."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from uqtool.data.inputs import media_items
from uqtool.data.media import NamedFiles, modality_of
from uqtool.data.names import LABEL_NAMES, is_hidden
from uqtool.data.readers.delimited import read_text
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.messages import listing, note, warn
from uqtool.options.values import Modality
from uqtool.storage.writing import REPORT_FILES, is_output_folder, is_predictions, is_report_file

LISTS_OF_FILES = (".csv", ".tsv", ".jsonl", ".xlsx", ".parquet")
ANNOTATIONS = "annotations.txt"  # Tiny ImageNet's: a file's name, a tab and its class
CONTAINERS = {"images", "image", "imgs", "img", "photos", "audio", "clips", "wavs", "files", "data"}


def visible(folder: Path) -> list[Path]:
    """List a folder, without what the system or uqtool put there."""
    own = REPORT_FILES if is_report_file(folder / "report.json") else ()
    entries = (each for each in folder.iterdir() if not (is_hidden(each.name) or each.name in own))
    return sorted(each for each in entries if not (each.is_dir() and is_output_folder(each)))


def read_folder(folder: Path, encoding: str | None, read: Callable[[Path], Table]) -> Table:
    """`read` opens a table that may lie beside the files, and say what each is."""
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
    skipped = [file for file in files if modality_of(file.name) != modality]
    table = table_of_files(folder, kept, encoding)
    lists = [f for f in skipped if f.suffix.lower() in LISTS_OF_FILES or _is_annotations(f)]
    used = _metadata_file(folder, lists, has_labels="label" in table.columns)
    if used and modality != "text" and (described := _described(table, used, read, modality)):
        table, skipped = described, [file for file in skipped if file != used]
    if skipped:
        lists = [file for file in lists if file in skipped]
        warn(
            f"{folder}: {len(skipped)} files are skipped, as they are not {modality} files.",
            cells=f"They are {listing(skipped, 4)}."
            + (f" If {lists[0]} holds the paths and labels, pass it instead." if lists else ""),
        )
    return table


def _is_annotations(file: Path) -> bool:
    return file.name.lower().endswith(ANNOTATIONS)


def _metadata_file(folder: Path, lists: list[Path], *, has_labels: bool) -> Path | None:
    lists = [file for file in lists if file.parent == folder and not is_predictions(file)]
    named = [file for file in lists if file.stem.lower() == "metadata"]
    found = named or ([] if has_labels else lists)
    return found[0] if len(found) == 1 else None


def _described(
    files: Table, file: Path, read: Callable[[Path], Table], modality: Modality
) -> Table | None:
    """Return the files that `file` lists, with its columns, if it does list them."""
    try:
        table = _read_annotations(file) if _is_annotations(file) else read(file)
    except InputError:
        if file.stem.lower() == "metadata":
            raise
        return None  # it may be anything
    finder = NamedFiles(table, modality)
    if (column := next(filter(finder.named_by, table.columns), None)) is None:
        return None
    items = media_items(table, column, modality)
    paths = [str(items.raw(row)) for row in range(len(table))]
    folders = {row["path"]: row.get("label") for row in files.arrow.to_pylist()}
    if unlisted := sorted(folders.keys() - set(paths)):
        warn(
            f"{len(unlisted)} files are left out, as {file} does not list them.",
            cells=f"They are {listing(unlisted, 3)}.",
        )
    note(f"{files.name}: reading the files that {file.name} lists.")
    others = table.arrow.drop_columns([c for c in table.columns if c in (column, "path")])
    columns = {"path": pa.array(paths), **{name: others[name] for name in others.column_names}}
    if "label" in files.columns and not any(map(table.find, LABEL_NAMES)):
        columns["label"] = pa.array(list(map(folders.get, paths)), pa.string())
    return replace(
        table,
        name=files.name,
        arrow=pa.table(columns),
        media=files.media,
        is_listing=True,
        records=None,
    )


def _read_annotations(file: Path) -> Table:
    rows = [line.split("\t") for line in read_text(file, None).splitlines() if "\t" in line]
    columns = {"path": [row[0] for row in rows], "label": [row[1] for row in rows]}
    return Table.of(str(file), pa.table(columns), folder=file.parent, file=file)


def table_of_files(folder: Path, files: list[Path], encoding: str | None) -> Table:
    columns: dict[str, list[str | None]] = {"path": [str(file) for file in files]}
    modality = modality_of(files[0].name)
    if modality == "text":
        columns["text"] = [read_text(file, encoding) for file in files]
    parts = [file.relative_to(folder).parts for file in files]
    tops = {each[0].lower() for each in parts if len(each) > 1}
    if tops and not (len(tops) == 1 and tops <= CONTAINERS):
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

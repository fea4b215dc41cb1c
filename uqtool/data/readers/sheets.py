"""Excel workbooks."""

import zipfile
import zlib
from contextlib import closing
from pathlib import Path
from typing import Any

from uqtool.data.numbers import unambiguous
from uqtool.data.readers.grid import Line, table_from_grid
from uqtool.data.table import Table
from uqtool.errors import InputError

LARGEST_UNPACKED_BYTES = 2**31


def read_sheets(path: Path) -> dict[str, list[Line]]:
    """Return the cells of each visible sheet that has any."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked <= LARGEST_UNPACKED_BYTES:
            with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
                shown = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
                sheets = {sheet.title: lines for sheet in shown if (lines := _lines(sheet))}
    except (
        zipfile.BadZipFile,
        zlib.error,
        LookupError,
        SyntaxError,
        TypeError,
        ValueError,
    ) as error:
        raise InputError(f"{path} is not a whole workbook ({error}). Save it as .xlsx.") from error
    if unpacked > LARGEST_UNPACKED_BYTES:
        raise InputError(f"{path} unpacks to over 2 GiB. Save it as CSV or parquet.")
    if not sheets:
        raise InputError(f"{path} is empty. Check that it is the right file.")
    return sheets


def table_from_sheet(path: Path, title: str, lines: list[Line]) -> Table:
    name = f"{path}, sheet {title}"
    return table_from_grid(name, lines, ragged=True, folder=path.parent, file=path)


def _lines(sheet: Any) -> list[Line]:
    sheet.reset_dimensions()  # some writers declare a wrong size, which would cut rows off
    rows = enumerate(sheet.iter_rows(values_only=True), start=1)
    lines = (
        Line(number, ["" if cell is None else unambiguous(cell) for cell in row])
        for number, row in rows
    )
    return [line for line in lines if line.filled]

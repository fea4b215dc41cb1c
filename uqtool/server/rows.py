"""A request's rows: their JSON schema, and their reading as a table."""

import base64
import codecs
import io
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import chain
from typing import Annotated, Any, NamedTuple

import pyarrow as pa
from PIL import Image
from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Field,
    ValidationError,
    create_model,
)

from uqtool.data.dates import clock_in
from uqtool.data.names import normalise_name
from uqtool.data.nested import to_array
from uqtool.data.schema import InputSchema
from uqtool.data.table import Table
from uqtool.data.tabular import TableColumn
from uqtool.errors import InputError, UnreadableRowsError
from uqtool.options.values import MODALITIES

NAME = "the request"
MOST_ROWS = 256
MOST_PIXELS, MOST_SECONDS, MOST_SAMPLES = 50_000_000, 600, 60_000_000
# Pillow reads others too, and for EPS would run another program.
IMAGE_FORMATS = sorted(
    {"JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM"}
    & {*Image.registered_extensions().values()}
)
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")

Problem = dict[str, Any]  # a `message`, and the `row` and the `field` if they are known


class Refusal(Exception):
    def __init__(self, status: int, *problems: Problem | str) -> None:
        self.status = status
        self.problems = [{"message": x} if isinstance(x, str) else x for x in problems]


class Request(NamedTuple):
    rows: list[tuple[Any, ...]]
    form: Hashable  # requests of one form are read as one table, and mean what each would alone


class RowReader:
    """Only the checkpoint's own fields are read. Media come as bytes, so no cell names a file."""

    def __init__(self, schema: InputSchema, segment: str | None) -> None:
        kinds, self._encoding = dict.fromkeys(schema.columns, _kind(schema)), schema.encoding
        self.columns = {name: name for name in kinds}  # by field
        if schema.modality in ("image", "audio"):
            self.columns = {schema.modality: schema.columns[0]}
        if segment is not None and segment not in kinds:
            kinds[segment], self.columns[segment] = str | int | float | bool | None, segment
        fields: Any = {
            f"field{at}": (kinds[column], Field(validation_alias=AliasChoices(name, column)))
            for at, (name, column) in enumerate(self.columns.items())
        }
        self.row = create_model("Row", **fields)
        row: Any = Annotated[self.row, BeforeValidator(self._respelt)]
        rows = Field(min_length=1, max_length=MOST_ROWS)
        self._request = create_model("Request", rows=(list[row], rows))

    def __call__(self, body: bytes) -> Request:
        try:
            request: Any = self._request.model_validate_json(body.removeprefix(codecs.BOM_UTF8))
        except ValidationError as error:
            raise _refusal(error) from None
        rows = [tuple(vars(row).values()) for row in request.rows]
        # A table's reading costs more than its model. Other inputs gain nothing by sharing one.
        form = frozenset(tuple(map(_form, chain(self._encoding, [None]), row)) for row in rows)
        is_shared = self._encoding and all(None not in each for each in form)
        return Request(rows, form if is_shared else object())

    def _respelt(self, row: Any) -> Any:
        """Find a field as `predict` finds a column, whatever its letter case and spaces."""
        if not isinstance(row, dict) or self.columns.keys() <= row.keys():
            return row
        keys = defaultdict(list)
        for key in row:
            keys[normalise_name(key)].append(key)
        matches = ((name, keys[normalise_name(name)]) for name in self.columns)
        return {name: row[found[0]] for name, found in matches if len(found) == 1} | row

    def table(self, requests: Sequence[Request]) -> Table:
        cells = zip(*(row for each in requests for row in each.rows), strict=True)
        arrays = [to_array(list(each)) for each in cells]
        return Table.of(NAME, pa.table(arrays, list(self.columns.values())))

    def refusal(self, error: InputError) -> Refusal:
        """Return what the model's own readers said, with the field that each message is about."""
        said: Any = error.problems if isinstance(error, UnreadableRowsError) else {None: str(error)}
        problems = []
        for row, message in said.items():
            named = (name for name, column in self.columns.items() if repr(column) in message)
            field = next(named, next(iter(self.columns)) if len(self.columns) == 1 else None)
            text = message.removeprefix(f"{NAME}, row {(row or 0) + 1}").lstrip(": ")
            problems.append({"row": row, "field": field, "message": text})
        return Refusal(422, *problems[: UnreadableRowsError.SHOWN])


def _form(column: TableColumn | None, cell: Any) -> Hashable | None:
    """Return None for a cell such as 1,234 or 1/2/2024, which other rows could settle."""
    if column is None or column.categories is not None:
        return type(cell).__name__
    if column.date_parts:
        return ("date", clock_in(cell)) if ISO_DATE.match(str(cell)) else None
    is_exact = type(cell) is float or (type(cell) is int and abs(cell) < 2**53)
    return float if cell is None or is_exact else None


def _kind(schema: InputSchema) -> Any:
    if schema.modality in ("image", "audio"):
        check = AfterValidator(_image if schema.modality == "image" else _sound)
        return Annotated[str, check, Field(description="The file's bytes, in base64.")]
    if schema.modality not in MODALITIES:
        return str | int | float | bool | list | dict
    cell = str | int | float | bool | None
    kinds = {"text": str, "vector": list[float], "table": cell, "scores": cell | list | dict}
    return kinds[schema.modality]


def _refusal(error: ValidationError) -> Refusal:
    problems: dict[Any, Problem] = {}
    for each in error.errors(include_input=False):
        _, row, field, *_ = (*each["loc"], None, None, None)
        message = each["msg"].removeprefix("Value error, ")
        if each["type"] == "too_long":
            return Refusal(413, f"A request may have {MOST_ROWS} rows. Send them in parts.")
        if row is None:
            message = 'It has no "rows"' if each["type"] == "missing" else message
            return Refusal(400, f'{message}. Send JSON such as {{"rows": [{{...}}]}}.')
        if (row, field) in problems and isinstance(each["loc"][-1], str):  # one for each type
            message = "Its type is none of those that GET /openapi.json lists for this field."
            del problems[row, field]
        problems.setdefault((row, field), {"row": row, "field": field, "message": message})
    return Refusal(422, *[*problems.values()][: UnreadableRowsError.SHOWN])


def _decoded(text: str) -> bytes:
    text = text.partition(";base64,")[2] if text.startswith("data:") else text
    text = "".join(text.split())
    try:  # the URL-safe alphabet too, which often comes without its padding
        return base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
    except ValueError:
        raise ValueError("Send the file's bytes in base64. No path or URL is opened.") from None


def _image(text: str) -> bytes:
    try:
        width, height = Image.open(
            io.BytesIO(content := _decoded(text)), formats=IMAGE_FORMATS
        ).size
    except OSError:
        raise ValueError(
            f"Send a whole file in base64, one of {', '.join(IMAGE_FORMATS)}."
        ) from None
    except Image.DecompressionBombError:
        width = height = MOST_PIXELS
    if width * height > MOST_PIXELS:
        raise ValueError(f"An image may have {MOST_PIXELS:,} pixels. Scale it down.")
    return content


def _sound(text: str) -> bytes:
    import soundfile

    try:
        found = soundfile.info(io.BytesIO(content := _decoded(text)))
    except soundfile.SoundFileError:
        raise ValueError("Send WAV, FLAC, Ogg, MP3 or AIFF, in base64.") from None
    if found.duration > MOST_SECONDS or found.frames * found.channels > MOST_SAMPLES:
        raise ValueError(
            f"A clip may have {MOST_SECONDS} seconds and {MOST_SAMPLES:,} samples. Cut it."
        )
    return content

"""Writes small files, and reads them the way a fit does."""

import io
from pathlib import Path

import openpyxl
import pyarrow as pa
import pytest
from PIL import Image

from uqtool.data.guessing import guess_input_columns, guess_label_columns, guess_task
from uqtool.data.labels import Labels, classes_in
from uqtool.data.schema import InputSchema, read_targets
from uqtool.data.sources import Reader
from uqtool.data.table import Table
from uqtool.errors import InputError


def refused(pattern):
    return pytest.raises(InputError, match=pattern)


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def workbook(name="data.xlsx", **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(name)
    return Path(name)


def encoded(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format=format, **options)
    return buffer.getvalue()


def grey(shade):
    return encoded(Image.new("L", (4, 4), shade))


def shades(images):
    return [images[index].getpixel((0, 0))[0] for index in range(len(images))]


def table(data, **settings):
    return Reader(**settings).open(data).scored_table()


def csv(text, **settings):
    return table(write("data.csv", text), **settings)


def columns(class_names=None, **cells):
    return Table.of("data", pa.table(cells), class_names=class_names or {})


def inputs(rows, modality, taken=()):
    names = guess_input_columns(rows, modality, taken)
    return InputSchema.describe(modality, names, [rows]).read(rows)


def fitted(rows, modality, names=None):
    """Return the inputs and each row's class name or targets, with all else guessed."""
    names = names or guess_label_columns(rows, [])
    if guess_task(rows, names) == "regression":
        targets = read_targets(rows, names).tolist()
    else:
        labels = Labels.read(rows, names[0], {})
        classes = classes_in([labels])
        targets = [classes[index] for index in labels.indices(classes, {})]
    return inputs(rows, modality, names), targets


def examples(rows):
    texts, labels = fitted(rows, "text")
    return [(*texts[index], label) for index, label in enumerate(labels)]


def numbers(rows):
    vectors, targets = fitted(
        rows, "table", [c for c in rows.columns if "label" in c] or rows.columns[-1:]
    )
    return vectors.matrix.tolist(), targets

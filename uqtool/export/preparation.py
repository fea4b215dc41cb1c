"""How a server prepares texts, images and columns without torch, each checked against uqtool."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from uqtool.backbones.preprocessing import Batch, ImagePreprocessor, TextPreprocessor
from uqtool.data.labels import label_key
from uqtool.data.schema import InputSchema
from uqtool.data.scores import MOST_ROUNDING
from uqtool.data.tabular import TableColumn
from uqtool.export.graph import SEGMENT, trace
from uqtool.options.values import LEAST_PROBABILITY
from uqtool.predictor.predictor import Predictor

FILTERS = ("BILINEAR", "BICUBIC", "LANCZOS", "NEAREST")
PROBE_SIZES = ((203, 117), (90, 161))
LARGEST_ERROR = 0.5  # in pixel levels of 255, on average

PREFIX = "input."  # before a column's name, which might else be an output's
LABEL_OPSET = ("ai.onnx.ml", 2)
NEW_VALUE = "(another value)"
REFUSAL = "uqtool refuses this input, as predict would"  # names the node that then fails


def tokenizer_file(preprocessor: TextPreprocessor, columns: int) -> bytes | None:
    """Return a `tokenizers` file that cuts and pads as uqtool does, if there can be one."""
    from tokenizers import Tokenizer, normalizers

    source = preprocessor.tokenizer
    if preprocessor.template is not None or not hasattr(source, "backend_tokenizer"):
        return None
    tokenizer = Tokenizer.from_str(source.backend_tokenizer.to_str())
    if preprocessor.lower_case:
        steps = [normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])]
        tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.enable_truncation(preprocessor.max_length, direction=source.truncation_side)
    side = "left" if preprocessor.padding == "left" else "right"
    tokenizer.enable_padding(direction=side, pad_id=source.pad_token_id, pad_token=source.pad_token)
    texts = [text for (text,) in preprocessor.probes()]
    texts += ["Très BIEN, 42!", "barn " * min(preprocessor.max_length, 10_000)]
    rows = [(preprocessor.prefix + text, text)[:columns] for text in texts]
    found = tokenizer.encode_batch([row if columns > 1 else row[0] for row in rows])
    expected = preprocessor([(text,) * columns for text in texts])["input_ids"].tolist()
    return tokenizer.to_str().encode() if [each.ids for each in found] == expected else None


def image_steps(preprocessor: ImagePreprocessor) -> dict[str, Any] | None:
    """Return the plain resize, crop and scaling that give the model's pixels, if any do."""
    noise = np.random.default_rng(0).integers(256, size=(24, 24, 3), dtype=np.uint8)
    side = preprocessor([Image.fromarray(noise)])["pixel_values"].shape[-1]
    # Libraries round a crop differently, which shows only at one width in four.
    sizes = [*PROBE_SIZES, *((side + extra, side) for extra in range(1, 7))]
    images = [Image.fromarray(noise).resize(size) for size in sizes]
    expected = [preprocessor([image])["pixel_values"][0].numpy() for image in images]
    if len({each.shape for each in expected}) > 1:
        return None
    black, white = (each.flatten().numpy() for each in preprocessor.pixel_range())
    crop, level = expected[0].shape[:0:-1], np.abs(white - black).mean() / 255
    shared = {"mode": "L" if preprocessor.grey else "RGB", "crop": list(crop)}
    shared |= {"scale": ((white - black) / 255).tolist(), "offset": black.tolist()}

    def error(steps: dict[str, Any]) -> float:
        pairs = zip(images, expected, strict=True)
        return max(np.abs(prepare_image(image, steps) - x).mean() for image, x in pairs) / level

    choices = itertools.product(_sizes(preprocessor.settings, crop), FILTERS, (0, 0.25))
    tried = (shared | {"resize": x, "filter": name, "crop_bias": bias} for x, name, bias in choices)
    best = min(tried, key=error)
    return best if error(best) <= LARGEST_ERROR else None


def prepare_image(image: Image.Image, steps: dict[str, Any]) -> np.ndarray:
    """`resize` is the shorter side, or both. `crop_bias` settles a crop on half pixels."""
    size = steps["resize"]
    if isinstance(size, int):
        size = [size * side // min(image.size) for side in image.size]
    resized = image.convert(steps["mode"]).resize(size, Image.Resampling[steps["filter"]])
    left, top = (
        round((a - b) / 2 - steps["crop_bias"]) for a, b in zip(size, steps["crop"], strict=True)
    )
    cropped = resized.crop((left, top, left + steps["crop"][0], top + steps["crop"][1]))
    pixels = np.atleast_3d(np.asarray(cropped)) * steps["scale"] + steps["offset"]
    return pixels.transpose(2, 0, 1).astype(np.float32)


def _sizes(settings: dict[str, Any], crop: tuple[int, ...]) -> Iterator[int | list[int]]:
    size = settings.get("size")
    stated = [x for x in (size.values() if isinstance(size, dict) else ()) if isinstance(x, int)]
    widened = [math.floor(side / (settings.get("crop_pct") or 1)) for side in crop]
    yield from dict.fromkeys([min(crop), min(widened), *stated])
    yield from (list(crop), widened)
    if isinstance(size, dict) and size.get("height") and size.get("width"):
        yield [size["width"], size["height"]]


def columns_graph(predictor: Predictor, schema: InputSchema, example: dict[str, Any]) -> Any:
    """`example` holds some rows, by column."""
    from onnx import TensorProto, helper

    decisions, traced = predictor.decisions, {}
    lookups: dict[str, tuple[str, dict[str, int] | None, int]] = {}  # with the code of other texts
    for place, name in enumerate(schema.columns):
        column = schema.encoding[place] if schema.encoding else TableColumn(name=name)
        codes = None if column.categories is None else _codes(column.categories, column.spellings)
        lookups[f"column{place}"] = name, codes, -1
    if (segment := decisions.coverage_column) is not None:
        own = next(
            (x.name for x in schema.encoding if label_key(x.name) == label_key(segment)), segment
        )
        lookups[SEGMENT] = own, _codes(decisions.segments, {}), len(decisions.segments)
    for inner, (name, codes, _) in lookups.items():
        values = example[name]
        traced[inner] = torch.tensor(values) if codes is None else torch.zeros(len(values)).long()
    model = trace(predictor, traced, partial(_scores if schema.scores else _table, schema))

    constants = {each.name for each in model.graph.initializer if each.dims == [1]}
    numbers_of_checks = itertools.count(1)  # as two nodes cannot share a name
    for node in model.graph.node:
        if node.op_type == "Gather" and node.input[0] in constants:
            node.name = f"{REFUSAL}: {_rule(schema)}, check {next(numbers_of_checks)}"
    inputs: dict[str, Any] = {}
    numbers = {name for name, codes, _ in lookups.values() if codes is None}
    for used in list(model.graph.input):
        name, codes, other = lookups[used.name]
        shape, source = ["rows", *np.shape(example[name])[1:]], PREFIX + name
        if codes is not None and name in numbers:  # a number that --coverage-by reads as text
            source += ".text"
        kind = TensorProto.DOUBLE if codes is None else TensorProto.STRING
        inputs[source] = helper.make_tensor_value_info(source, kind, shape)
        if codes is None:
            node = helper.make_node("Identity", [source], [used.name])
        else:
            table: Any = {"keys_strings": [*codes], "values_int64s": [*codes.values()]}
            node = helper.make_node(
                "LabelEncoder",
                [source],
                [used.name],
                domain=LABEL_OPSET[0],
                default_int64=other,
                **table,
            )
        model.graph.node.insert(0, node)
    del model.graph.input[:]
    model.graph.input.extend(inputs.values())
    model.opset_import.append(helper.make_opsetid(*LABEL_OPSET))
    return model


def example_columns(predictor: Predictor, schema: InputSchema, features: Tensor) -> dict[str, Any]:
    """Return rows, by column, that resemble these features."""
    rows, found, start = len(features), {}, 0
    if schema.scores is not None:
        values = features if schema.scores.kind == "prediction" else features.log_softmax(dim=1)
        if schema.scores.kind == "probability":
            values = values.exp() * (100 if schema.scores.in_percent else 1)
        if len(schema.columns) == values.shape[1]:
            found = dict(zip(schema.columns, values.T.numpy(), strict=True))
        elif schema.scores.is_list:
            found = {schema.columns[0]: values.numpy()}
        else:
            is_margin = schema.scores.kind == "logit" and not schema.scores.is_log
            rival = values[:, 0] if is_margin else 0
            found = {schema.columns[0]: (values[:, 1] - rival).numpy()}
    for column in schema.encoding:
        if column.date_parts:
            found[column.name] = 1.7e9 + 1e7 * np.arange(rows)  # seconds
        elif column.categories is None:
            found[column.name] = features[:, start].numpy().copy()
            found[column.name][-1 if start else -2] = np.nan
        else:
            found[column.name] = _cycled(column.categories, rows)
        start += column.width
    segment, known = predictor.decisions.coverage_column, set(map(label_key, found))
    if segment is not None and label_key(segment) not in known:
        found[segment] = _cycled(predictor.decisions.segments, rows)
    return found


def _cycled(categories: list[str], rows: int) -> np.ndarray:
    return np.resize(np.array([*categories, NEW_VALUE], dtype=object), rows)


def _codes(categories: list[str], spellings: dict[str, int]) -> dict[str, int]:
    """ONNX cannot fold letter case, so the usual spellings are listed."""
    codes: dict[str, int] = {}
    for code, name in enumerate(categories):
        forms = (name.lower(), name.upper(), name.title(), name.capitalize(), name)
        codes |= {text: code for form in forms for text in (form.replace(" ", "_"), form)}
    return codes | {name: code for code, name in enumerate(categories)} | spellings


def _rule(schema: InputSchema) -> str:
    if schema.scores is None:
        return "numbers must not be infinite"
    if schema.scores.is_log:
        return "a log-probability must not be above 0"
    if schema.scores.kind != "probability":
        return "scores must be finite"
    if len(schema.columns) == 1 and not schema.scores.is_list:
        return f"a probability must lie from 0 to {100 if schema.scores.in_percent else 1}"
    return "a row's probabilities must not be negative, and must sum to 1 or to 100"


def _refusing(values: Tensor, is_valid: Tensor | None = None) -> Tensor:  # (rows, columns) each
    """ONNX has no assertion, but an index out of range stops a run."""
    is_valid = values - values == 0 if is_valid is None else is_valid  # if they are finite
    faults = (~is_valid).long().sum(dim=1)
    return values + torch.zeros(1, dtype=torch.float64).index_select(0, faults)[:, None]


def _table(schema: InputSchema, batch: Batch) -> tuple[Batch, Batch]:
    parts, unknown = [], []
    for place, column in enumerate(schema.encoding):
        cells = batch.pop(f"column{place}")[:, None]
        if column.categories is None:
            cells = _refusing(cells, (cells - cells == 0) | (cells != cells))
        else:
            unknown.append(cells < 0)
        parts += [each.double() for each in column.encode(cells)]
    more = {}
    if unknown:
        more["unknown_category"] = torch.cat(unknown, dim=1).double().sum(dim=1) > 0
    return batch | {"features": torch.cat(parts, dim=1)}, more


def _scores(schema: InputSchema, batch: Batch) -> tuple[Batch, Batch]:
    assert schema.scores is not None
    cells = [batch.pop(f"column{place}") for place in range(len(schema.columns))]
    values = cells[0] if cells[0].ndim == 2 else torch.stack(cells, dim=1)
    is_single = values.shape[1] == 1
    if schema.scores.kind == "probability" or schema.scores.is_log:
        if is_single:
            values = values.exp() if schema.scores.is_log else values
            values = values / (100 if schema.scores.in_percent else 1)
            values = torch.cat([1 - values, values], dim=1)
        total = values.sum(dim=1, keepdim=True)
        is_whole = ((total - 1).abs() <= MOST_ROUNDING) | ((total / 100 - 1).abs() <= MOST_ROUNDING)
        values = _refusing(values, is_whole & (values >= -1e-6))
        least = torch.tensor(LEAST_PROBABILITY, dtype=torch.float64)
        values = torch.maximum(values / values.sum(dim=1, keepdim=True), least).log()
    else:
        values = _refusing(values)
        if schema.scores.kind == "logit" and is_single:
            values = torch.cat([torch.zeros_like(values), values], dim=1)
    features = values if schema.scores.kind == "prediction" else values.log_softmax(dim=1)
    return batch | {"features": features}, {}

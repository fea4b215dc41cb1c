"""The benchmarks' features, from the data in $UQTOOL_DATA through uqtool's own cache."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from uqtool.backbones.extractor import Extractor, pinned
from uqtool.backbones.features import Features
from uqtool.backbones.loading.entry import choose_device
from uqtool.backbones.spec import BackboneSpec, Runtime
from uqtool.data.guessing import guess_input_columns
from uqtool.data.schema import InputSchema
from uqtool.data.sources import Reader

IMAGE_MODEL = BackboneSpec(model="timm/resnet18.a1_in1k", image_size=128)
TEXT_MODEL = BackboneSpec(model="sentence-transformers/all-MiniLM-L6-v2")


@cache
def extractor(text: bool) -> Extractor:
    runtime = Runtime(device=choose_device("auto"))
    return Extractor(*pinned(TEXT_MODEL if text else IMAGE_MODEL, runtime), runtime)


def load_both_layers(name: str, split: str) -> tuple[Features, Tensor]:
    table = Reader().open(f"{name}:{split}").scored_table()
    model = extractor(text=not table.media)
    modality, label = model.located.modality, next(iter(table.class_names))
    schema = InputSchema(modality=modality, columns=guess_input_columns(table, modality, [label]))
    _, labels = np.unique(table.column(label).to_numpy(), return_inverse=True)
    return model.features(schema.read(table), table.name), torch.from_numpy(labels)


def load(name: str, split: str) -> tuple[Tensor, Tensor]:
    """Return a split's features, and its labels numbered from 0."""
    features, labels = load_both_layers(name, split)
    return features.last, labels

"""A model's own head from class names: by a text encoder, CLIP or SigLIP, or entailment."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from uqtool.backbones.extractor import Extractor
from uqtool.backbones.features import Features, FeatureSource
from uqtool.backbones.spec import BackboneInfo, OwnHead
from uqtool.data.inputs import Items, items_in_memory
from uqtool.data.labels import ClassFinder, distinct_names, label_key
from uqtool.errors import InputError
from uqtool.messages import note, status

ENCODER_SCALE = 20.0  # of the cosines, as sentence-transformers are trained
HYPOTHESIS, CAPTION = "This example is {}.", "a photo of a {}."
DUAL_ENCODERS = ("clip", "siglip", "siglip2")
PAIRS_AT_ONCE = 2**14


class ZeroShot(NamedTuple):
    head: OwnHead
    settings: dict[str, Any]  # of its reader, which a checkpoint stores


def spelt_out(labels: Sequence[str]) -> list[str] | None:
    """Return the labels as a person would write them, unless they are LABEL_0 and the like."""
    spelt = [" ".join(re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", each).split()) for each in labels]
    return spelt if len({re.sub(r"[\d\W]", "", each) for each in spelt}) > len(spelt) / 2 else None


def zero_shot(extractor: Extractor, classes: list[str]) -> ZeroShot | None:
    """Return the head that these classes make of the model, if they make any."""
    own, files = extractor.info.own_head, extractor.located

    def head(weight: Tensor, bias: Tensor | None = None) -> OwnHead:
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        return OwnHead(weight=weight, bias=bias, labels=classes, synonyms=[])

    if own is not None and None not in (places := _places(own, classes)):
        return ZeroShot(head(own.weight[places], own.bias[places]), {})
    if (names := spelt_out(classes)) is None:
        return None
    if own is not None and _entailment(own) is not None:
        note(f"Each class is read as the hypothesis {HYPOTHESIS!r}, in a pass of its own.")
        weight = torch.eye(len(classes), len(classes) + extractor.info.width)
        return ZeroShot(head(weight), {"hypotheses": [*map(HYPOTHESIS.format, names)]})
    if own is None and files.modality == "text" and files.json("modules.json"):
        found = extractor.features(items_in_memory(names, "text"), "the class names").last
        return ZeroShot(head(ENCODER_SCALE * normalize(found)), {"unit_length": True})
    if own is None and files.json("config.json").get("model_type") in DUAL_ENCODERS:
        return ZeroShot(head(_caption_weights(extractor, names)), {"unit_length": True})
    return None


def reader_for(source: FeatureSource, settings: Mapping[str, Any] | None) -> FeatureSource:
    if not settings:
        return source
    assert isinstance(source, Extractor)
    if "hypotheses" in settings:
        return Entailment(source, settings["hypotheses"])
    source.unit_length = True  # so that a linear head gives cosines
    return source


class Entailment(FeatureSource):
    """A row's features are each hypothesis's logit of entailment, and the mean of their states."""

    def __init__(self, extractor: Extractor, hypotheses: list[str]) -> None:
        self.extractor, self.hypotheses = extractor, hypotheses

    @property
    def info(self) -> BackboneInfo:  # type: ignore[override]
        return replace(self.extractor.info, stages=())

    @property
    def network(self) -> nn.Module:
        return self.extractor.network

    def features(self, items: Items, name: str, /, *, cached: bool = True) -> Features:
        own, count, parts = self.info.own_head, len(self.hypotheses), []
        assert own is not None
        place = _entailment(own)
        for start in range(0, len(items), step := max(PAIRS_AT_ONCE // count, 1)):
            pairs = self._pairs(items.take(slice(start, start + step)))
            states = self.extractor.features(pairs, name, cached=cached).last
            states = states.view(-1, count, states.shape[1])
            logits = states @ own.weight[place] + own.bias[place]
            parts.append(torch.cat([logits, states.mean(dim=1)], dim=1))
        return Features(torch.cat(parts))

    def _pairs(self, items: Items) -> Items:
        count = len(self.hypotheses)

        def pair(at: int) -> tuple[str, str]:
            return " ".join(items.raw(at // count)), self.hypotheses[at % count]

        return Items("text", len(items) * count, pair, lambda at: items.where(at // count))


def _places(own: OwnHead, classes: list[str]) -> list[Any]:
    """A class of ImageNet's has several names."""
    others = [
        (*x.split(","), *(own.synonyms[at] if own.synonyms else ()))
        for at, x in enumerate(own.labels)
    ]
    aliases = {label_key(each): at for at, names in enumerate(others) for each in names}
    return [*map(ClassFinder(distinct_names(own.labels), aliases), classes)]


def _entailment(own: OwnHead) -> int | None:
    return next((at for at, x in enumerate(own.labels) if x.lower().startswith("entail")), None)


@torch.no_grad()
def _caption_weights(extractor: Extractor, names: list[str]) -> Tensor:
    import transformers

    from uqtool.backbones.loading.pretrained import read_config, read_network

    files, runtime = extractor.located, extractor.runtime
    with status("Reading the class names"):
        config = read_config(files, runtime)
        network, missing = read_network(transformers.AutoModel, files, runtime, config)
        tokenizer = transformers.AutoTokenizer.from_pretrained(files.folder)
        has_words = len(tokenizer) > len(tokenizer.all_special_ids)
        if not has_words or any(each.startswith("text_") for each in missing):
            raise InputError("This model's files lack its text side, so --classes makes no head.")
        # SigLIP reads its last token, and was trained on texts padded to full length.
        length = config.text_config.max_position_embeddings
        tokens = tokenizer(
            [*map(CAPTION.format, names)],
            padding="max_length",
            max_length=length,
            truncation=True,
            return_tensors="pt",
        ).input_ids.to(network.device)
        parts = [network.get_text_features(input_ids=x).pooler_output for x in tokens.split(64)]
    return (network.logit_scale.exp() * normalize(torch.cat(parts))).float().cpu()

"""A vector for each word: the states of its first sub-token, read in overlapping windows."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from uqtool.backbones.batching import (
    TOKENS,
    Items,
    PaddingCheck,
    Positions,
    by_length,
    gather,
    is_same_in_a_batch,
    padded,
)
from uqtool.backbones.extractor import Extractor
from uqtool.backbones.feature_cache import Columns, FeatureCache, cache_key
from uqtool.backbones.features import Features, FeatureSource
from uqtool.backbones.loading.entry import explaining_failure, placed
from uqtool.backbones.loading.locate import ModelFiles
from uqtool.backbones.precision import without_tf32
from uqtool.backbones.preprocessing import TextPreprocessor
from uqtool.backbones.spec import BackboneInfo, OwnHead
from uqtool.errors import InputError
from uqtool.memory import BackOff
from uqtool.messages import listing, progress, status
from uqtool.tasks.tagging.entities import LONGEST_WINDOW
from uqtool.tasks.tagging.sentences import Sentence

WORDS_VERSION = 2  # raise it with any change to how words become features
EARLIER_DEPTH = 2 / 3
SENTENCES_AT_ONCE = 256


class Window(NamedTuple):
    tokens: list[int]
    places: Positions  # of the first sub-tokens of the words that are read here
    words: Positions  # those words' numbers


def is_tagger(located: ModelFiles) -> bool:
    names = (located.base or located).json("config.json").get("architectures") or ()
    is_adapted = located.json("adapter_config.json").get("task_type") == "TOKEN_CLS"
    return is_adapted or any(name.endswith("ForTokenClassification") for name in names)


class WordReader(FeatureSource):
    """A word's units are the last layer, then an earlier one scaled to the same length."""

    def __init__(self, extractor: Extractor) -> None:
        self.extractor = extractor
        self.key = cache_key(f"words/{WORDS_VERSION}/{extractor.key}")

    @cached_property
    def info(self) -> BackboneInfo:  # type: ignore[override]
        return FeatureCache(self.key).read_info() or self.tagger.info

    @cached_property
    def tagger(self) -> "Tagger":
        spec = self.extractor.spec
        with status(f"Loading {spec.model}"), explaining_failure(spec):
            tagger = Tagger(self.extractor)
        FeatureCache(self.key).write_info(tagger.info, spec.model)
        if self.extractor.variant is not None:
            self.extractor.variant.apply(tagger)
        return tagger

    @property
    def runnable(self) -> "Tagger":
        return self.tagger

    def differentiable(self, items: Items) -> Features:
        tagger = self.tagger
        words = torch.cat([tagger.vectors(tagger.tensors([x])) for x in tagger.windows(items[0])])
        rows = torch.zeros(len(words), dtype=torch.int64, device=words.device)
        return Features.of_units(words, rows, 1, words.shape[1] // 2)

    @property
    def network(self) -> nn.Module:
        return self.tagger.network

    @property
    def preprocessor(self) -> TextPreprocessor:
        return self.tagger.preprocessor

    def forward(self, first: Tensor | None, batch: Mapping[str, Tensor]) -> Features:
        """`word_starts` holds each word's row, and the place of its first sub-token there."""
        tensors = {**batch, **({} if first is None else {"input_ids": first})}
        if (starts := tensors.get("word_starts")) is None:
            raise InputError(
                "A tagger also needs `word_starts`. Or use `predict`, which takes text."
            )
        words, rows = self.tagger.vectors(tensors), starts[:, 0]
        return Features.of_units(words, rows, tensors["input_ids"].shape[0], words.shape[1] // 2)

    def features(self, items: Items, name: str, /, *, cached: bool = True) -> Features:
        counts = np.array([len(items[row].spans) for row in range(len(items))], dtype=np.int64)
        rows, starts = np.repeat(np.arange(len(items)), counts), counts.cumsum() - counts
        # A word's key is its sentence's, and then its place, so that a sentence sorts together.
        keys = items.digests[rows].view(np.uint8).reshape(-1, 16)
        keys[:, 12:] = (np.arange(len(rows)) - starts[rows]).astype(">u4")[:, None].view(np.uint8)

        def compute(wanted: Positions) -> Iterator[tuple[Positions, Columns]]:
            sentences = np.unique(rows[wanted])
            tagger = self.tagger
            with progress(f"Reading {name}", len(sentences)) as advance:
                for at in range(0, len(sentences), SENTENCES_AT_ONCE):
                    part = sentences[at : at + SENTENCES_AT_ONCE]
                    for words, vectors in tagger.read([items[row] for row in part], starts[part]):
                        found = wanted.searchsorted(words).clip(max=len(wanted) - 1)
                        if (is_wanted := wanted[found] == words).any():
                            yield found[is_wanted], {"words": vectors[is_wanted]}
                    advance(len(part))

        cache = FeatureCache(self.key) if cached else None
        words = gather(keys.view("S16")[:, 0], compute, cache)["words"]
        return Features.of_units(words, torch.from_numpy(rows), len(items), words.shape[1] // 2)


class Tagger:
    def __init__(self, extractor: Extractor) -> None:
        import transformers

        from uqtool.backbones.loading.pretrained import read_config, read_network, read_preprocessor

        spec, located, self.runtime = extractor.spec, extractor.located, extractor.runtime
        config, has_head = read_config(located, self.runtime), is_tagger(located)
        if names := located.json("config.json").get("id2label"):  # an adapter has its own
            config.id2label = {int(index): label for index, label in names.items()}
        kind = transformers.AutoModelForTokenClassification if has_head else transformers.AutoModel
        network, missing = read_network(kind, located, self.runtime, config)
        preprocessor = read_preprocessor(spec, located, self.runtime, network)
        assert isinstance(preprocessor, TextPreprocessor)
        if config.is_encoder_decoder and not has_head:
            network = network.get_encoder()
            missing = {name for name in missing if not name.startswith("decoder.")}
        if lacking := [name for name in missing if "pooler" not in name.split(".")]:
            raise InputError(
                f"The files of {spec.model} lack {listing(sorted(lacking), 4)}, so it would tag at "
                "random. Save the whole model again."
            )
        if not preprocessor.tokenizer.is_fast:
            raise InputError(f"The tokenizer of {spec.model} gives no offsets. Use another model.")
        self.network, self.preprocessor, self.back_off = network, preprocessor, BackOff()
        marked = preprocessor.tokenizer("a", return_special_tokens_mask=True)
        inner = np.flatnonzero(np.array(marked["special_tokens_mask"]) == 0)
        self.opening = marked["input_ids"][: inner[0]]
        self.closing = marked["input_ids"][inner[-1] + 1 :]

        probes = preprocessor.probe_tokens()
        self.head = _last_linear(network, probes[0]) if has_head else None
        own = None
        if self.head is not None:
            weight, labels = self.head.weight.float().cpu().clone(), config.id2label
            bias = weight.new_zeros(len(weight))
            if self.head.bias is not None:
                bias = self.head.bias.float().cpu().clone()
            names = [str(labels[index]) for index in range(len(weight))]
            own = OwnHead(weight=weight, bias=bias, labels=names, synonyms=[], problem="tokens")
        self.info = BackboneInfo(
            architecture=type(network).__name__,
            features="each word's first sub-token",
            preprocessing=preprocessor.settings,
            own_head=own,
        )
        self.padding = PaddingCheck(network, self._every_token, probes)
        preprocessor.padding = "right" if self.padding.has_passed else "none"
        # A model that pools tokens, such as Funnel, cannot run on very few.
        runs = partial(is_same_in_a_batch, network, self._every_token)
        sizes = range(len(marked["input_ids"]), len(probes[0]))
        self.fewest_tokens = next((size for size in sizes if runs([probes[0][:size]])), 1)
        placed(network, self.runtime)

    def probe(self) -> Tensor:
        return _run_on(self.network, self.preprocessor.probe_tokens()[0])[0]

    def read(
        self, sentences: Sequence[Sentence], starts: Positions
    ) -> Iterator[tuple[Positions, Tensor]]:
        """Yield words' numbers, counted from each sentence's start, and their vectors."""
        windows = [
            window._replace(words=window.words + start)
            for sentence, start in zip(sentences, starts, strict=True)
            for window in self.windows(sentence)
        ]
        lengths = np.array([len(each.tokens) for each in windows])
        budget = TOKENS[next(self.network.parameters()).device.type]
        plan = partial(by_length, lengths, budget, size=self.runtime.batch_size)
        for batch in plan(pads=self.padding.allows(plan(), lengths, lambda x: windows[x].tokens)):
            some = [windows[at] for at in batch]
            vectors = torch.cat(list(self.back_off(partial(self._vectors, some), len(some))))
            if not vectors.isfinite().all():
                raise InputError("The model's features are not finite. Try --dtype float32.")
            yield np.concatenate([each.words for each in some]), vectors

    def windows(self, sentence: Sentence) -> Iterator[Window]:
        """Each word is read in the window where it lies nearest to the middle."""
        # Taggers are trained with a space before every word.
        words = [f" {word}" for word in sentence.words]
        encoded = self.preprocessor.tokenizer(
            "".join(words),
            add_special_tokens=False,
            split_special_tokens=True,
            return_offsets_mapping=True,
        )
        pad = self.preprocessor.tokenizer.pad_token_id
        tokens = encoded["input_ids"] or [pad]
        ends = np.array([end for _, end in encoded["offset_mapping"]])
        starts = np.cumsum([0, *map(len, words[:-1])])
        firsts = ends.searchsorted(starts, side="right").clip(max=len(tokens) - 1)
        size = min(self.preprocessor.max_length, LONGEST_WINDOW) - len(self.opening + self.closing)
        last = max(len(tokens) - size, 0)
        openings = np.array([*range(0, last, max(size // 2, 1)), last])
        owners = ((openings[:-1] + openings[1:] + size) / 2).searchsorted(firsts, side="right")
        edges = owners.searchsorted(np.arange(len(openings) + 1))
        for at, low, high in zip(openings, edges[:-1], edges[1:], strict=True):
            if low < high:
                inside = [*self.opening, *tokens[at : at + size], *self.closing]
                inside += [pad] * (self.fewest_tokens - len(inside))
                places = firsts[low:high] - at + len(self.opening)
                yield Window(inside, places, np.arange(low, high))

    def _every_token(self, rows: Sequence[list[int]]) -> list[Tensor]:
        windows = [Window(row, *[np.arange(len(row))] * 2) for row in rows]
        return [*self._vectors(windows, slice(None)).split([*map(len, rows)])]

    def tensors(self, windows: list[Window]) -> dict[str, Tensor]:
        """Return the network's inputs, and `word_starts`."""
        device, rows = next(self.network.parameters()).device, [each.tokens for each in windows]
        owners = np.repeat(np.arange(len(windows)), [len(each.places) for each in windows])
        starts = np.column_stack([owners, np.concatenate([each.places for each in windows])])
        batch = padded(rows, self.preprocessor.tokenizer.pad_token_id, device)
        return batch | {"word_starts": torch.from_numpy(starts).to(device)}

    @torch.no_grad()
    def _vectors(self, windows: list[Window], part: slice) -> Tensor:
        return self.vectors(self.tensors(windows[part])).cpu()

    @without_tf32()
    def vectors(self, tensors: Mapping[str, Tensor]) -> Tensor:
        batch, read = dict(tensors), list[Tensor]()
        starts = batch.pop("word_starts")
        with ExitStack() as hooks:
            if self.head is not None:
                hooks.enter_context(
                    self.head.register_forward_pre_hook(lambda _, x: read.extend(x))
                )
            output = self.network(**batch, output_hidden_states=True)
        states = output.hidden_states
        last = read[-1] if read else output.last_hidden_state
        earlier = states[round(EARLIER_DEPTH * (len(states) - 1))]
        earlier = earlier if earlier.shape[1:] == last.shape[1:] else last
        last, earlier = (each[starts[:, 0], starts[:, 1]].float() for each in (last, earlier))
        earlier = nn.functional.normalize(earlier) * last.norm(dim=1, keepdim=True)
        return torch.cat([last, earlier], dim=1)


def _run_on(network: nn.Module, tokens: list[int]) -> Any:
    return network(input_ids=torch.tensor([tokens], device=next(network.parameters()).device))


@torch.no_grad()
@without_tf32()
def _last_linear(network: nn.Module, tokens: list[int]) -> nn.Linear:
    """Return the layer whose output is the model's logits."""
    outputs: dict[nn.Linear, Tensor] = {}
    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(
                    layer.register_forward_hook(lambda m, _, y: outputs.update({m: y}))
                )
        logits = _run_on(network, tokens).logits
    for layer, output in outputs.items():
        if output.equal(logits):
            return layer
    raise InputError(
        f"No linear layer of {type(network).__name__} gives its logits, so its features cannot be "
        "checked. Save the model without its head."
    )

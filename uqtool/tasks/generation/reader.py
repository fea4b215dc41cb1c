"""A generator's outputs for inputs, and its scores on references."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from uqtool import distributed
from uqtool.backbones.batching import gather
from uqtool.backbones.extractor import Extractor
from uqtool.backbones.feature_cache import Columns, FeatureCache, cache_key
from uqtool.backbones.features import Features, FeatureSource
from uqtool.backbones.generator import Generation, Generator
from uqtool.backbones.precision import without_tf32
from uqtool.backbones.spec import BackboneInfo
from uqtool.backbones.token_scores import in_batches, open_generator, token_temperature
from uqtool.data.inputs import Items, digest_all
from uqtool.data.rows import Rows
from uqtool.messages import note, progress
from uqtool.metrics.estimates import Array, Frame
from uqtool.metrics.generation import bleu_counts, bleu_tokeniser, rouge_l, token_scores
from uqtool.sampling import Positions, Relations, folds

SHOWN_BYTES = 1024  # of each output, kept for the report's examples


class TextReader(FeatureSource):
    """Its temperature scales the token probabilities, and never changes the text."""

    def __init__(self, extractor: Extractor, generation: Generation) -> None:
        self.extractor, self.generation = extractor, generation

    @property
    def generator(self) -> Generator:
        """Of a model's variants, one is in memory at a time."""
        shared, key = self.extractor.shared, (self.extractor.key, self.generation.model_dump_json())
        if shared.get("generator key") != key:
            shared["generator"] = shared["generator key"] = None  # frees the last one first
            shared["generator"] = open_generator(self.extractor, self.generation)
            shared["generator key"] = key
        return shared["generator"]

    @property
    def network(self) -> nn.Module:
        return self.generator.network

    def generate(self, inputs: Items) -> list[str]:
        texts, generator = inputs.texts(), self.generator
        _noting_cuts(generator, texts, "the inputs")

        def run(rows: list[int]) -> list[str]:
            return generator.generate([texts[row] for row in rows])

        return in_batches(generator, texts, run, generating=True)

    def features(self, inputs: Items, name: str, /, *, cached: bool = True) -> Features:
        """`confidence` is the geometric mean of the output's token probabilities."""
        texts, generator = inputs.texts(), self.generator
        is_cut = _noting_cuts(generator, texts, name)
        with progress(f"Generating for {name}", len(texts)) as advance:

            def run(rows: list[int]) -> list[tuple[str, float]]:
                batch = [texts[row] for row in rows]
                outputs = generator.generate(batch)
                scores = generator.token_scores(batch, outputs, self.generation.temperature or 1.0)
                advance(len(rows) * distributed.processes())
                sure = [np.exp(-s.nll.mean()) if len(s.nll) else np.nan for s in scores]
                return list(zip(outputs, sure, strict=True))

            outputs, sure = zip(*in_batches(generator, texts, run, generating=True), strict=True)
        frame = {"output": _as_bytes(outputs), "confidence": np.array(sure), "cut": is_cut}
        return _as_features({key: torch.tensor(values) for key, values in frame.items()})

    def scores(self, rows: Rows, metric: str) -> Features:
        """Return each row's token scores and, if it has a reference, its output's `metric`."""
        assert isinstance(rows.inputs, Items)
        extractor = self.extractor
        texts, temperatures = rows.inputs.texts(), self._temperatures(rows)
        pairs = zip(texts, texts if rows.targets is None else rows.targets, strict=True)
        digests = digest_all(
            repr(x).encode() for x in zip(pairs, temperatures.tolist(), strict=True)
        )
        tokeniser = bleu_tokeniser(() if rows.targets is None else rows.targets)
        if metric == "bleu":
            note(f"{rows.name}: BLEU uses sacreBLEU's {tokeniser} tokeniser, by the script.")
        # Readers that differ only in temperature generate the same.
        scored, earlier = extractor.shared.get(extractor.key, (None, {}))
        generates = rows.targets is not None and scored is not rows
        settings = self.generation.model_dump_json()
        cache = FeatureCache(
            cache_key(f"{extractor.key}/{metric}/{tokeniser}/{settings}/{generates}")
        )

        def compute(wanted: Positions) -> Iterator[tuple[Positions, Columns]]:
            generator, asked = self.generator, [texts[row] for row in wanted]
            cache.write_info(BackboneInfo(), extractor.spec.model)
            with progress(f"Scoring {rows.name}", len(wanted)) as advance:
                for batch in generator.batches(asked, generating=generates):
                    some = [asked[at] for at in batch]
                    given = None if rows.targets is None else rows.targets[wanted[batch]].tolist()
                    generator.encoder_state = "unchanged"  # one encoder pass serves both steps
                    frame = _token_frame(generator, some, given, temperatures[wanted[batch]])
                    if generates and given is not None:
                        outputs = generator.generate(some)
                        frame["output"] = _as_bytes(outputs, SHOWN_BYTES)
                        if metric == "bleu":
                            frame["bleu_counts"] = bleu_counts(outputs, given, tokeniser)
                        else:
                            frame["rouge_l"] = rouge_l(outputs, given)
                    generator.encoder_state = None
                    advance(len(batch))
                    yield np.array(batch), {key: torch.tensor(x) for key, x in frame.items()}

        found = (earlier if scored is rows else {}) | gather(digests, compute, cache)
        extractor.shared[extractor.key] = rows, found
        if cut := int(found.pop("cut").sum()):
            note(f"{rows.name}: {cut} of {len(rows)} rows were cut to fit (--max-length).")
        return _as_features(dict(sorted(found.items())))

    @without_tf32()
    def forward(self, first: Tensor | None, batch: Mapping[str, Tensor]) -> Any:
        """Return the model's own kind of output."""
        generator = self.generator
        output = generator.network(*([] if first is None else [first]), **batch)
        if (temperature := self.generation.temperature or 1) != 1:
            output.logits = output.logits / temperature
            if (labels := batch.get("labels")) is not None:
                logits = output.logits[:, :-1] if generator.is_causal else output.logits
                output.loss = cross_entropy(logits.float().mT, labels[:, -logits.shape[1] :])
        return output

    def _temperatures(self, rows: Rows) -> Array:  # (rows,)
        found = np.full(len(rows), self.generation.temperature or 1.0)
        if self.generation.temperature is None:
            note(
                f"No token temperature is stored, so the baseline scores each half of {rows.name} "
                "with one fitted on the other half."
            )
            for others, half in folds(rows.strata(), 2, 0, Relations(rows.relations.groups)):
                if len(others):
                    found[half] = token_temperature(self.generator, rows.take(others), 0)
        return found


def _are_cut(generator: Generator, texts: list[str]) -> Array:
    lengths = generator.preprocessor.lengths([(text,) for text in texts])
    return np.array(lengths) > generator.preprocessor.max_length


def _noting_cuts(generator: Generator, texts: list[str], name: str) -> Array:
    is_cut, limit = _are_cut(generator, texts), generator.preprocessor.max_length
    if is_cut.any():
        note(f"{name}: {is_cut.sum()} of {len(texts)} rows were cut to {limit} tokens.")
    return is_cut


def _as_bytes(texts: Sequence[str], width: int | str = "") -> Array:  # (rows, bytes)
    encoded = np.array([each.encode(errors="replace") for each in texts], dtype=f"S{width}")
    return encoded.view(np.uint8).reshape(len(texts), -1)


def _as_features(columns: Columns) -> Features:
    return Features(torch.empty(len(next(iter(columns.values()))), 0), columns)


def _token_frame(
    generator: Generator, texts: list[str], references: list[str] | None, temperatures: Array
) -> Frame:
    scores = generator.token_scores(texts, references, temperatures)
    tokens = [token_scores(*each) for each in scores]
    frame = {key: np.stack([each[key] for each in tokens]) for key in tokens[0]}
    return frame | {"cut": _are_cut(generator, texts)}

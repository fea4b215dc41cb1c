"""Models that write text: their outputs for inputs, and per-row scores for a report."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from uqtool import distributed
from uqtool.backbones.batching import Positions
from uqtool.backbones.cache import Columns, FeatureCache
from uqtool.backbones.extractor import Extractor
from uqtool.backbones.generator import Generator, load_generator
from uqtool.backbones.results import gather
from uqtool.backbones.spec import Card
from uqtool.data.copies import find_groups
from uqtool.data.inputs import Inputs, Items, digest_all
from uqtool.data.rows import Rows
from uqtool.errors import InputError
from uqtool.messages import note, progress, status, warn
from uqtool.metrics.estimates import Frame, Groups
from uqtool.metrics.generation import token_scores
from uqtool.metrics.scripts import bleu_tokeniser
from uqtool.tasks.generation import TextGeneration
from uqtool.tasks.scored import Scored
from uqtool.tasks.text_layout import Generation

SHOWN_BYTES = 1024  # of each output, kept for the report's examples
ROWS_AT_ONCE = 1024


def texts_of(inputs: Inputs) -> list[str]:
    assert isinstance(inputs, Items)
    texts = [" ".join(inputs[row]) for row in range(len(inputs))]
    if "" in texts:
        raise InputError(f"{inputs.where(texts.index(''))} is empty. Give it some text.")
    return texts


def open_generator(extractor: Extractor, generation: Generation) -> Generator:
    with status(f"Loading {extractor.spec.model}"):
        generator = load_generator(extractor.spec, extractor.located, extractor.runtime)
    generator.preprocessor.prefix, generator.settings = generation.prefix, generation.settings
    if extractor.variant is not None:
        extractor.variant.apply(generator)
    return generator


def in_batches(
    generator: Generator,
    texts: Sequence[str],
    run: Callable[[list[int]], Sequence[Any]],
    *,
    generating: bool,
) -> list[Any]:
    """Return `run`'s value for each text, in order, with the texts shared between processes."""

    def compute(mine: Any) -> list[Any]:
        found: dict[int, Any] = {}
        for batch in generator.batches([texts[row] for row in mine], generating=generating):
            found.update(zip(batch, run(mine[batch].tolist()), strict=True))
        return [found[position] for position in range(len(mine))]

    return distributed.shared_out(len(texts), compute)


class TextPredictor:
    """`members` name each model's files and the change made to it; one is in memory at a time."""

    def __init__(
        self, task: TextGeneration, generation: Generation, members: dict[str, Extractor]
    ) -> None:
        self.task, self.generation, self.members = task, generation, members
        self._loaded: tuple[str, Generator] | None = None

    def generator(self, name: str = "fitted") -> Generator:
        extractor = self.members[name]
        if self._loaded is None or self._loaded[0] != extractor.key:
            self._loaded = None  # frees the last one first
            self._loaded = extractor.key, open_generator(extractor, self.generation)
        return self._loaded[1]

    def generate(self, inputs: Inputs) -> list[str]:
        texts, generator = texts_of(inputs), self.generator()
        self._warn_if_cut(generator, texts, "the inputs")
        return in_batches(
            generator,
            texts,
            lambda rows: generator.generate([texts[r] for r in rows]),
            generating=True,
        )

    def predictions(
        self, inputs: Inputs, name: str, cached: bool = True
    ) -> Iterator[dict[str, Any]]:
        """`confidence` is the geometric mean of the output's token probabilities."""
        every_text, generator = texts_of(inputs), self.generator()
        self._warn_if_cut(generator, every_text, name)
        with progress(f"Writing for {name}", len(every_text)) as advance:
            for start in range(0, len(every_text), ROWS_AT_ONCE):
                texts = every_text[start : start + ROWS_AT_ONCE]

                def write(rows: list[int], texts: list[str] = texts) -> list[tuple[str, float]]:
                    batch = [texts[row] for row in rows]
                    outputs = generator.generate(batch)
                    scores = generator.token_scores(batch, outputs)
                    advance(len(rows) * distributed.processes())
                    sure = [np.exp(-s.nll.mean()) if len(s.nll) else np.nan for s in scores]
                    return list(zip(outputs, sure, strict=True))

                outputs, sure = zip(
                    *in_batches(generator, texts, write, generating=True), strict=True
                )
                yield {"prediction": np.array(outputs, dtype=object), "confidence": np.array(sure)}

    def score(self, rows: Rows) -> Scored:
        texts, frames, outputs = texts_of(rows.inputs), {}, {}
        pairs = zip(texts, texts if rows.targets is None else rows.targets, strict=True)
        digests = digest_all(repr(pair).encode() for pair in pairs)
        tokeniser = bleu_tokeniser(() if rows.targets is None else rows.targets)
        if self.task.primary == "bleu":
            note(f"{rows.name}: BLEU uses sacreBLEU's {tokeniser} tokeniser, by the script.")
        for name, extractor in self.members.items():
            identity = (
                f"{extractor.key}/{self.task.name}/{tokeniser}/{self.generation.model_dump_json()}"
            )
            cache = FeatureCache(hashlib.sha256(identity.encode()).hexdigest()[:32])
            columns = gather(digests, partial(self._score, name, rows, cache, tokeniser), cache)
            frames[name] = {key: columns[key].numpy() for key in sorted(columns)}
            if (shown := frames[name].pop("output", None)) is not None:
                outputs[name] = [
                    each.tobytes().rstrip(b"\0").decode(errors="ignore") for each in shown
                ]
            if cut := int(frames[name].pop("cut").sum()):
                warn(f"{rows.name}: {cut} of {len(rows)} rows were cut to fit (--max-length).")
        return Scored(frames, outputs=outputs)

    def thresholds(self) -> dict[str, Any]:
        return {}

    def groups(self, rows: Rows) -> Groups:
        return find_groups([rows], [], tabular=False, classes=False).groups

    def latent_space(self, rows: Rows) -> None:
        return None

    def modules(self) -> list[nn.Module]:
        return [self.generator().network]

    def forward(self, first: Tensor | None, batch: Mapping[str, Tensor]) -> Any:
        return self.generator().network(*([] if first is None else [first]), **batch)

    def _score(
        self, name: str, rows: Rows, cache: FeatureCache, tokeniser: str, wanted: Positions
    ) -> Iterator[tuple[Positions, Columns]]:
        generator, rows = self.generator(name), rows.take(wanted)
        cache.write_card(Card(), self.members[name].spec.model)
        texts, references = texts_of(rows.inputs), rows.targets
        with progress(f"Scoring {rows.name} ({name})", len(rows)) as advance:
            for batch in generator.batches(texts, generating=references is not None):
                given = None if references is None else references[batch].tolist()
                frame = self._score_batch(
                    generator, [texts[row] for row in batch], given, tokeniser
                )
                advance(len(batch))
                yield np.array(batch), {key: torch.tensor(each) for key, each in frame.items()}

    def _score_batch(
        self, generator: Generator, texts: list[str], references: list[str] | None, tokeniser: str
    ) -> Frame:
        generator.encoder_state = "unchanged"  # one encoder pass serves both steps
        tokens = [token_scores(*each) for each in generator.token_scores(texts, references)]
        frame = {key: np.stack([each[key] for each in tokens]) for key in tokens[0]}
        lengths = generator.preprocessor.lengths([(text,) for text in texts])
        frame["cut"] = np.array(lengths) > generator.preprocessor.max_length
        if references is not None:
            outputs = generator.generate(texts)
            shown = np.array([each.encode() for each in outputs], dtype=f"S{SHOWN_BYTES}")
            frame["output"] = shown.view(np.uint8).reshape(len(texts), -1)
            frame |= self.task.text_scores(outputs, references, tokeniser)
        generator.encoder_state = None
        return frame

    @staticmethod
    def _warn_if_cut(generator: Generator, texts: list[str], name: str) -> None:
        limit = generator.preprocessor.max_length
        if cut := sum(n > limit for n in generator.preprocessor.lengths([(t,) for t in texts])):
            warn(f"{name}: {cut} of {len(texts)} rows were cut to {limit} tokens.")

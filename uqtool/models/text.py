"""Models that write text: their outputs for inputs, and per-row scores for a report."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from uqtool import distributed
from uqtool.backbones.cache import FeatureCache
from uqtool.backbones.extractor import Extractor
from uqtool.backbones.generator import Generator, load_generator
from uqtool.backbones.spec import Card
from uqtool.data.inputs import Inputs, Items, digest_all
from uqtool.errors import InputError
from uqtool.messages import progress, status, warn
from uqtool.metrics.estimates import Frame
from uqtool.metrics.generation import bleu_counts, rouge_l, token_scores
from uqtool.models.base import Scored
from uqtool.models.manifest import Generation, Manifest
from uqtool.tasks.reader import Rows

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
        extractor.variant.apply(generator.network)
    return generator


def text_scores(task: str, outputs: Sequence[str], references: Sequence[str]) -> Frame:
    if task == "translation":
        return {"bleu_counts": bleu_counts(outputs, references)}
    return {"rouge_l": rouge_l(outputs, references)}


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


class Writer:
    """`members` name each model's files and the change made to it; one is in memory at a time."""

    def __init__(self, manifest: Manifest, members: dict[str, Extractor]) -> None:
        assert manifest.generation is not None
        self.manifest, self.members, self.generation = manifest, members, manifest.generation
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
        frames, outputs = {}, {}
        for name in self.members:
            found = distributed.shared_out(len(rows), partial(self._score, name, rows))
            frames[name] = {
                key: np.stack([each[key] for each in found]) for key in sorted(found[0])
            }
            if (shown := frames[name].pop("output", None)) is not None:
                outputs[name] = [
                    each.tobytes().rstrip(b"\0").decode(errors="ignore") for each in shown
                ]
            if cut := int(frames[name].pop("cut").sum()):
                warn(f"{rows.name}: {cut} of {len(rows)} rows were cut to fit (--max-length).")
        return Scored(frames, outputs=outputs)

    def _score(self, name: str, every_row: Rows, mine: Any) -> list[Frame]:
        """Return each row's scores: from the cache where it has them, else from the model."""
        rows = every_row.take(mine)
        extractor, texts = self.members[name], texts_of(rows.inputs)
        references = None if rows.targets is None else rows.targets.tolist()
        identity = f"{extractor.key}/{self.manifest.task}/{self.generation.model_dump_json()}"
        cache = FeatureCache(hashlib.sha256(identity.encode()).hexdigest()[:32])
        contents = (repr(pair).encode() for pair in zip(texts, references or texts, strict=True))
        digests, first, inverse = np.unique(digest_all(contents), True, True)
        found: dict[int, Frame] = {}
        for positions, columns in cache.read(digests):
            for row, position in enumerate(positions):
                found[position] = {key: values[row].numpy() for key, values in columns.items()}
        if missing := [position for position in range(len(digests)) if position not in found]:
            generator = self.generator(name)
            card = Card(
                architecture=type(generator.network).__name__,
                features="scores",
                width=0,
                preprocessing={},
            )
            cache.write_card(card, extractor.spec.model)
            plan = generator.batches(
                [texts[first[each]] for each in missing], generating=bool(references)
            )
            with progress(f"Scoring {rows.name} ({name})", len(missing)) as advance:
                for batch in plan:
                    wanted = [missing[each] for each in batch]
                    given = references and [references[row] for row in first[wanted]]
                    frame = self._score_batch(
                        generator, [texts[row] for row in first[wanted]], given
                    )
                    cache.add(digests[wanted], {key: torch.tensor(v) for key, v in frame.items()})
                    for row, position in enumerate(wanted):
                        found[position] = {key: values[row] for key, values in frame.items()}
                    advance(len(batch))
            cache.flush()
        return [found[position] for position in inverse]

    def _score_batch(
        self, generator: Generator, texts: list[str], references: list[str] | None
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
            frame |= text_scores(self.manifest.task, outputs, references)
        generator.encoder_state = None
        return frame

    @staticmethod
    def _warn_if_cut(generator: Generator, texts: list[str], name: str) -> None:
        limit = generator.preprocessor.max_length
        if cut := sum(n > limit for n in generator.preprocessor.lengths([(t,) for t in texts])):
            warn(f"{name}: {cut} of {len(texts)} rows were cut to {limit} tokens.")

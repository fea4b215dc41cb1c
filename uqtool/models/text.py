"""Models that write text: their outputs for inputs, and per-row scores for a report."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from uqtool import distributed
from uqtool.backbones.batching import Positions
from uqtool.backbones.cache import Columns, FeatureCache
from uqtool.backbones.extractor import Extractor
from uqtool.backbones.generator import Generator, load_generator
from uqtool.backbones.precision import without_tf32
from uqtool.backbones.results import gather
from uqtool.backbones.spec import Card
from uqtool.data.copies import find_groups
from uqtool.data.inputs import Inputs, Items, digest_all
from uqtool.data.rows import Rows
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.messages import note, progress, status
from uqtool.metrics.estimates import Array, Frame, Groups
from uqtool.metrics.generation import token_scores
from uqtool.metrics.scripts import bleu_tokeniser
from uqtool.models.temperature import TEMPERATURE_ROWS, best_temperature, token_curves
from uqtool.sampling import Relations, folds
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

    distributed.require_same(ascii(texts).encode())
    return distributed.shared_out(len(texts), compute)


def token_temperature(generator: Generator, rows: Rows, seed: int) -> float:
    """Return the temperature that gives some of the rows' tokens the lowest NLL."""
    rows = rows.sample(TEMPERATURE_ROWS, seed)
    texts, references = texts_of(rows.inputs), rows.targets

    def score(batch: list[int]) -> list[Array]:
        given = None if references is None else references[batch].tolist()
        return token_curves(generator, [texts[row] for row in batch], given)

    with status("Fitting a token temperature"):
        return best_temperature(np.array(in_batches(generator, texts, score, generating=False)))


class TextPredictor:
    """`members` name each model's files and the change made to it; one is in memory at a time.

    A member's temperature scales its token probabilities, and never changes what it writes.
    """

    def __init__(
        self,
        task: TextGeneration,
        generation: Generation,
        members: dict[str, Extractor],
        temperatures: Mapping[str, float],
    ) -> None:
        self.task, self.generation, self.members = task, generation, members
        self.temperatures, self._temperature = temperatures, temperatures.get("fitted", 1.0)
        self._loaded: tuple[str, Generator] | None = None

    def generator(self, name: str = "fitted") -> Generator:
        extractor = self.members[name]
        if self._loaded is None or self._loaded[0] != extractor.key:
            self._loaded = None  # frees the last one first
            self._loaded = extractor.key, open_generator(extractor, self.generation)
        return self._loaded[1]

    def generate(self, inputs: Inputs) -> list[str]:
        texts, generator = texts_of(inputs), self.generator()
        self._are_cut(generator, texts, "the inputs")
        return in_batches(
            generator,
            texts,
            lambda rows: generator.generate([texts[r] for r in rows]),
            generating=True,
        )

    def predictions(
        self, inputs: Inputs, name: str, cached: bool = True, tables: Sequence[Table] = ()
    ) -> Iterator[dict[str, Any]]:
        """`confidence` is the geometric mean of the output's token probabilities."""
        every_text, generator = texts_of(inputs), self.generator()
        is_cut = self._are_cut(generator, every_text, name)
        with progress(f"Writing for {name}", len(every_text)) as advance:
            for start in range(0, len(every_text), ROWS_AT_ONCE):
                texts = every_text[start : start + ROWS_AT_ONCE]

                def write(rows: list[int], texts: list[str] = texts) -> list[tuple[str, float]]:
                    batch = [texts[row] for row in rows]
                    outputs = generator.generate(batch)
                    scores = generator.token_scores(batch, outputs, self._temperature)
                    advance(len(rows) * distributed.processes())
                    sure = [np.exp(-s.nll.mean()) if len(s.nll) else np.nan for s in scores]
                    return list(zip(outputs, sure, strict=True))

                outputs, sure = zip(
                    *in_batches(generator, texts, write, generating=True), strict=True
                )
                yield {
                    "prediction": np.array(outputs, dtype=object),
                    "confidence": np.array(sure),
                    "input_truncated": is_cut[start : start + ROWS_AT_ONCE],
                }

    def unreadable(self, inputs: Inputs) -> dict[int, str]:
        return {}  # a long text is cut

    def score(self, rows: Rows) -> Scored:
        texts, frames, outputs = texts_of(rows.inputs), {}, {}
        pairs = list(zip(texts, texts if rows.targets is None else rows.targets, strict=True))
        tokeniser = bleu_tokeniser(() if rows.targets is None else rows.targets)
        if self.task.primary == "bleu":
            note(f"{rows.name}: BLEU uses sacreBLEU's {tokeniser} tokeniser, by the script.")
        written: dict[str, Frame] = {}  # members that differ only in temperature write the same
        for name, extractor in self.members.items():
            temperatures = self._temperatures(name, rows)
            keys = zip(pairs, temperatures.tolist(), strict=True)
            digests = digest_all(repr(key).encode() for key in keys)
            writes = rows.targets is not None and extractor.key not in written
            settings = self.generation.model_dump_json()
            identity = f"{extractor.key}/{self.task.name}/{tokeniser}/{settings}/{writes}"
            cache = FeatureCache(hashlib.sha256(identity.encode()).hexdigest()[:32])
            compute = partial(self._score, name, rows, temperatures, writes and tokeniser, cache)
            found = {key: x.numpy() for key, x in gather(digests, compute, cache).items()}
            frames[name] = dict(sorted((written.setdefault(extractor.key, found) | found).items()))
            if (shown := frames[name].pop("output", None)) is not None:
                outputs[name] = [
                    each.tobytes().rstrip(b"\0").decode(errors="ignore") for each in shown
                ]
            if cut := int(frames[name].pop("cut").sum()):
                note(f"{rows.name}: {cut} of {len(rows)} rows were cut to fit (--max-length).")
        return Scored(frames, outputs=outputs)

    def thresholds(self, fit_rows: int | None) -> dict[str, Any]:
        return {}

    def groups(self, rows: Rows) -> Groups:
        return find_groups([rows], [], tabular=False, classes=False).groups

    def latent_space(self, rows: Rows) -> None:
        return None

    def modules(self) -> list[nn.Module]:
        return [self.generator().network]

    @without_tf32()
    def forward(self, first: Tensor | None, batch: Mapping[str, Tensor]) -> Any:
        generator = self.generator()
        output = generator.network(*([] if first is None else [first]), **batch)
        if self._temperature != 1:
            output.logits = output.logits / self._temperature
            if (labels := batch.get("labels")) is not None:
                logits = output.logits[:, :-1] if generator.is_causal else output.logits
                output.loss = cross_entropy(logits.float().mT, labels[:, -logits.shape[1] :])
        return output

    def _temperatures(self, name: str, rows: Rows) -> Array:  # (rows,)
        found = np.full(len(rows), self.temperatures.get(name, 1.0))
        if name == "temperature" and name not in self.temperatures:
            note(
                f"No token temperature is stored, so the baseline scores each half of {rows.name} "
                "with one fitted on the other half."
            )
            for others, half in folds(rows.strata(), 2, 0, Relations(rows.relations.groups)):
                if len(others):
                    found[half] = token_temperature(self.generator(name), rows.take(others), 0)
        return found

    def _score(
        self,
        name: str,
        rows: Rows,
        temperatures: Array,
        tokeniser: str | Literal[False],  # of BLEU, if the model is to write
        cache: FeatureCache,
        wanted: Positions,
    ) -> Iterator[tuple[Positions, Columns]]:
        generator, rows = self.generator(name), rows.take(wanted)
        cache.write_card(Card(), self.members[name].spec.model)
        every_text, references = texts_of(rows.inputs), rows.targets
        with progress(f"Scoring {rows.name} ({name})", len(rows)) as advance:
            for batch in generator.batches(every_text, generating=bool(tokeniser)):
                texts = [every_text[row] for row in batch]
                given = None if references is None else references[batch].tolist()
                generator.encoder_state = "unchanged"  # one encoder pass serves both steps
                frame = _token_frame(generator, texts, given, temperatures[wanted][batch])
                if tokeniser and given is not None:
                    outputs = generator.generate(texts)
                    shown = np.array([each.encode() for each in outputs], dtype=f"S{SHOWN_BYTES}")
                    frame["output"] = shown.view(np.uint8).reshape(len(texts), -1)
                    frame |= self.task.text_scores(outputs, given, tokeniser)
                generator.encoder_state = None
                advance(len(batch))
                yield np.array(batch), {key: torch.tensor(each) for key, each in frame.items()}

    @staticmethod
    def _are_cut(generator: Generator, texts: list[str], name: str) -> Array:
        limit = generator.preprocessor.max_length
        is_cut = np.array(generator.preprocessor.lengths([(text,) for text in texts])) > limit
        if is_cut.any():
            note(f"{name}: {is_cut.sum()} of {len(texts)} rows were cut to {limit} tokens.")
        return is_cut


def _token_frame(
    generator: Generator, texts: list[str], references: list[str] | None, temperatures: Array
) -> Frame:
    scores = generator.token_scores(texts, references, temperatures)
    tokens = [token_scores(*each) for each in scores]
    lengths = np.array(generator.preprocessor.lengths([(text,) for text in texts]))
    frame = {key: np.stack([each[key] for each in tokens]) for key in tokens[0]}
    return frame | {"cut": lengths > generator.preprocessor.max_length}

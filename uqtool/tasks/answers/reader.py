"""Answers for any rows: from the cache where it has them, and only else from the model."""

from collections.abc import Iterable, Iterator
from functools import cached_property, partial

import numpy as np
import torch
from torch import nn

from uqtool.backbones.batching import Items, Positions, by_length, gather
from uqtool.backbones.extractor import Extractor
from uqtool.backbones.feature_cache import Columns, FeatureCache, cache_key
from uqtool.backbones.features import Features, FeatureSource
from uqtool.backbones.generator import Generator, load_generator
from uqtool.backbones.preprocessing import CLOCK
from uqtool.errors import InputError, UnreadableRowsError
from uqtool.memory import BackOff
from uqtool.messages import note, progress, status, warn
from uqtool.tasks.answers.answering import LETTER_MASS, Answerer
from uqtool.tasks.answers.prompts import Prompt, Prompter, template_of
from uqtool.tasks.answers.rows import Prompting
from uqtool.tasks.results import texts_from_bytes

ANSWERS_VERSION = 3  # raise it with any change to how questions become answers and states
TOKENS = {"cpu": 4096, "cuda": 65_536}  # in a batch, the new ones included
MOST_ROWS = {"cpu": 64, "cuda": 256}
ROWS_AT_ONCE = 4096
NOTABLE_SHARE = 0.1  # of the answers
LEAST_LETTER_MASS = 0.5


class AnswerReader(FeatureSource):
    """A row's digest holds its whole prompt, so the key needs only what else shapes the answer."""

    def __init__(self, extractor: Extractor, prompting: Prompting) -> None:
        self.extractor, self.prompting = extractor, prompting
        is_dated = prompting.chat and CLOCK in template_of(extractor.located)
        self.date = prompting.date if is_dated else None
        settings = prompting.model_dump(include={"chat", "max_new_tokens", "whole_turn"})
        self._identity = repr((ANSWERS_VERSION, extractor.key, settings, self.date))

    @cached_property
    def answerer(self) -> Answerer:
        extractor = self.extractor
        with status(f"Loading {extractor.spec.model}"):
            generator = load_generator(extractor.spec, extractor.located, extractor.runtime)
        if extractor.variant is not None:
            extractor.variant.apply(generator)
        prompter = Prompter(
            generator.preprocessor.tokenizer,
            generator.preprocessor.max_length,
            is_causal=generator.is_causal,
            chat=self.prompting.chat,
            new_tokens=self.prompting.max_new_tokens,
            date=self.date,
            loader=extractor.spec.loader,
            whole_turn=self.prompting.whole_turn,
        )
        return Answerer(generator, prompter)

    @property
    def network(self) -> nn.Module:
        return self.answerer.network

    @property
    def runnable(self) -> Generator:
        return self.answerer.generator

    def differentiable(self, items: Items) -> Features:
        """An answer is first written, and then read again as if it were given."""
        answerer, question, columns = self.answerer, items[0], {}
        if not question.choices and question.answer is None:
            columns = answerer([answerer.prompter(question, items.where(0))])
            question = question._replace(answer=texts_from_bytes(columns["text"])[0] or ".")
        columns |= answerer.read([answerer.prompter(question, items.where(0))])
        return Features(columns.pop("last"), columns)

    def unreadable(self, items: Items, rows: Iterable[int] | None = None) -> dict[int, str]:
        """Return, by position, why the model cannot be given a row. Nothing is generated."""
        prompter, problems = self.answerer.prompter, {}
        for row in range(len(items)) if rows is None else rows:
            try:
                prompter(items[row], items.where(row))
            except InputError as error:
                problems[row] = str(error)
        return problems

    def features(self, items: Items, name: str, /, *, cached: bool = True) -> Features:
        # Each kind of row has its own columns, and so its own folder.
        kind = (bool(items[0].choices), items[0].answer is None)
        key = cache_key(f"answers/{self._identity}/{kind}")
        cache = FeatureCache(key) if cached else None
        if cache and not cache.read_info():
            cache.write_info(self.info, self.extractor.spec.model)
        columns = gather(items.digests, partial(self._compute, items, name), cache)
        if cut := int(columns["cut"].sum()):
            note(f"{name}: the context of {cut} of {len(items)} rows was cut (--max-length).")
        if "truncated" in columns and columns["truncated"].float().mean() > NOTABLE_SHARE:
            warn(
                f"{name}: {columns['truncated'].float().mean():.0%} of the answers were cut at "
                f"{self.prompting.max_new_tokens} tokens. Fit with a higher --max-new-tokens, "
                "or ask for less."
            )
        if "choice" in columns:
            mass = columns["statistics"][:, LETTER_MASS].exp().mean()
            if mass < LEAST_LETTER_MASS:
                warn(
                    f"{name}: the choices' letters get only {mass:.0%} of the model's probability, "
                    "so it would rather say something else. Try another --prompt."
                )
        return Features(columns.pop("last"), columns)

    def _compute(
        self, items: Items, name: str, rows: Positions
    ) -> Iterator[tuple[Positions, Columns]]:
        if self.unreadable(items, rows):  # which holds only the first of rows that repeat
            raise UnreadableRowsError(self.unreadable(items))
        answerer, back_off = self.answerer, BackOff()
        with progress(f"Answering {name}", len(rows)) as advance:
            for start in range(0, len(rows), ROWS_AT_ONCE):
                some = rows[start : start + ROWS_AT_ONCE]
                prompts = [answerer.prompter(items[row], items.where(row)) for row in some]
                for batch in self.batches(prompts):
                    chosen = [prompts[at] for at in batch]
                    parts = back_off(lambda part, x=chosen: answerer(x[part]), len(chosen))  # type: ignore[misc]
                    columns = {key: torch.cat([each[key] for each in parts]) for key in parts[0]}
                    if not all(each.isfinite().all() for each in columns.values()):
                        raise InputError("The model's states are not finite. Try --dtype float32.")
                    advance(len(batch))
                    yield start + batch, columns

    def batches(self, prompts: list[Prompt]) -> list[Positions]:
        """Return positions in batches of similar length, the longest first."""
        generator, size = self.answerer.generator, self.extractor.runtime.batch_size
        device = generator.network.device.type
        writes = not (prompts[0].choices or prompts[0].answer)
        new = self.prompting.max_new_tokens * writes
        lengths = np.array([len(each.tokens) + len(each.answer) + new for each in prompts])
        planned = by_length(lengths, TOKENS[device], MOST_ROWS[device], size=size)

        def tokens(row: int) -> list[int]:
            return prompts[row].tokens + prompts[row].answer * generator.is_causal

        return generator.checked(planned, lengths, tokens, writes)

"""Greedy transcripts, with each word's statistics and states: from a decoder, or by CTC."""

import inspect
import math
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import regex
import torch
from torch import Tensor
from torch.nn.functional import normalize

from uqtool.backbones.feature_cache import Columns
from uqtool.backbones.loading.entry import explaining_failure
from uqtool.backbones.preprocessing import LONGEST_SOUND
from uqtool.backbones.units import ModelReader, architecture_of, log_odds
from uqtool.data.media import Sound
from uqtool.errors import InputError
from uqtool.tasks.transcription.grading import UNSPACED, pieces

STATISTICS, WORD_BYTES = 13, 96
SPARE_TOKENS, TOKENS_A_SECOND = 10, 6  # past which a decoder is taken to be looping
OTHER_LANGUAGES = 3  # take so many times the tokens of English
LOOPING = 2.4  # how well such a text compresses, as in Whisper's paper
SILENCE = 1e-4  # the loudest sample, for which a decoder would still say something
PAUSE = 0.1  # seconds


class Token(NamedTuple):
    text: str  # with its leading space
    figures: Tensor  # (3,): its log-probability, the entropy, and its lead over the next best
    state: Tensor


class Transcript(NamedTuple):
    tokens: list[Token]
    sound: Tensor  # the mean of the encoder's frames
    width: int  # of a token's state
    is_truncated: bool = False


class SpeechReader(ModelReader):
    version = "speech/1"

    @property
    def auto_class(self) -> str:  # type: ignore[override]
        is_ctc = architecture_of(self.extractor.located).endswith("ForCTC")
        return "AutoModelForCTC" if is_ctc else "AutoModelForSpeechSeq2Seq"

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        located, trust = self.extractor.located, self.extractor.runtime.trust_remote_code
        with explaining_failure(self.extractor.spec):
            folder = (located.base or located).folder
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)

    def read(self, item: Sound) -> Columns:
        hear = self._by_ctc if self.auto_class == "AutoModelForCTC" else self._by_decoder
        parts: list[Transcript] = []
        words: list[list[Token]] = []
        for window in _windows(item):
            heard = hear(self.runnable.placed(self.runnable.preprocessor([window])), window)
            parts.append(heard)
            if np.abs(window.samples).max() > SILENCE:
                words += _words(heard.tokens, is_first=not words)
        seconds = len(item.samples) / item.rate
        empty = torch.zeros(0, STATISTICS + WORD_BYTES + parts[0].width)
        return {
            "last": torch.stack([each.sound for each in parts]).mean(dim=0),
            "units": _units(words, seconds) if words else empty,
            "truncated": torch.tensor(any(each.is_truncated for each in parts)),
        }

    def _by_ctc(self, batch: dict[str, Tensor], window: Sound) -> Transcript:
        """A token is a run of frames. Its edges are always unsure, so the best frame counts."""
        output = self.network(**batch, output_hidden_states=True)
        states, logits = output.hidden_states[-1][0].float().cpu(), output.logits[0].float().cpu()
        ids, counts = logits.argmax(dim=1).unique_consecutive(return_counts=True)
        runs = (each.split(counts.tolist()) for each in (_figures(logits), states))
        delimiter = getattr(self.tokenizer, "word_delimiter_token", None)
        silent, tokens = {self.network.config.pad_token_id, *self.tokenizer.all_special_ids}, []
        for number, figures, own in zip(ids.tolist(), *runs, strict=True):
            text = self.tokenizer.convert_ids_to_tokens(number) or ""
            if text == delimiter or number not in silent:
                best = figures[figures[:, 0].argmax()].clone()
                best[1] = figures[:, 1].mean()
                text = " " if text == delimiter else text.replace("▁", " ")
                tokens.append(Token(text, best, own.mean(dim=0)))
        return Transcript(tokens, states.mean(dim=0), states.shape[1])

    def _by_decoder(self, batch: dict[str, Tensor], window: Sound) -> Transcript:
        network, seconds = self.network, len(window.samples) / window.rate
        mask = batch.pop("attention_mask", None)
        encoded = network.get_encoder()(**batch)
        frames = encoded[0][0].float().cpu()
        if mask is not None:  # the rest is padding
            frames = frames[: max(1, round(len(frames) * float(mask.float().mean())))]
        prompt, banned, banned_first = self._decoding
        is_english = self.settings.get("language") in (None, "en")
        rate = TOKENS_A_SECOND * (1 if is_english else OTHER_LANGUAGES)
        room = getattr(network.config, "max_target_positions", None) or math.inf
        most = int(min(SPARE_TOKENS + rate * seconds, room - len(prompt)))
        ends, given, cache = np.ravel(network.generation_config.eos_token_id), prompt, None
        accepted = inspect.signature(network.forward).parameters  # by transformers' version
        cache_name = "cache" if "cache" in accepted else "past_key_values"
        steps: list[tuple[int, Tensor, Tensor]] = []
        for _ in range(most):
            output = network(
                encoder_outputs=encoded,
                decoder_input_ids=torch.tensor([given], device=encoded[0].device),
                **{cache_name: cache},
                use_cache=True,
                output_hidden_states=True,
            )
            logits, states = output.logits[0, -1].float().cpu(), output.decoder_hidden_states
            logits[banned if steps else banned + banned_first] = -1e4
            given, cache = [int(logits.argmax())], output[cache_name]
            state = states[len(states) // 2][0, -1].float().cpu()
            if given[0] in ends:
                break
            steps.append((given[0], _figures(logits[None])[0], state))
        tokens = list(self._spelt(steps))
        text = "".join(each.text for each in tokens).encode()
        is_looping = len(steps) == most or len(text) > LOOPING * len(zlib.compress(text))
        return Transcript(tokens, frames.mean(dim=0), len(state), is_looping)

    @cached_property
    def _decoding(self) -> tuple[list[int], list[int], list[int]]:
        """Return the prompt, the tokens that it may never write, and those never first."""
        settings = self.network.generation_config
        prompt = [settings.decoder_start_token_id]
        size = self.network.config.get_text_config(decoder=True).vocab_size
        if language := self.settings.get("language"):
            prompt += [settings.lang_to_id[f"<|{language}|>"], settings.task_to_id["transcribe"]]
        banned = {*(settings.suppress_tokens or ()), *self.tokenizer.all_special_ids}
        if (untimed := getattr(settings, "no_timestamps_token_id", None)) is not None:
            prompt.append(untimed)
            banned |= {*range(settings.decoder_start_token_id, size)}
        if None in prompt:
            raise InputError("This model does not say how its transcripts start. Use another.")
        banned -= {*np.ravel(settings.eos_token_id).tolist()}
        first = settings.begin_suppress_tokens or ()
        return prompt, [x for x in banned if x < size], [x for x in first if x < size]

    def _spelt(self, steps: list[tuple[int, Tensor, Tensor]]) -> Iterator[Token]:
        """A character may take several tokens, which then count as one."""
        done, start, ids = "", 0, [each[0] for each in steps]
        for stop in range(1, len(steps) + 1):
            text = self.tokenizer.decode(ids[:stop], clean_up_tokenization_spaces=False)
            if not text.endswith("\ufffd") or stop - start > 3:
                _, figures, states = zip(*steps[start:stop], strict=True)
                yield Token(text[len(done) :], _joined(figures), torch.stack(states).mean(dim=0))
                done, start = text, stop


def _windows(sound: Sound) -> Iterator[Sound]:
    """Cut a long clip at the quietest moment in the last third of each 30 seconds."""
    samples, longest = sound.samples, LONGEST_SOUND * sound.rate
    pause = max(1, int(PAUSE * sound.rate))
    while len(samples) > longest:
        start = 2 * longest // 3
        loudness = np.square(samples[start : start + (longest - start) // pause * pause])
        cut = start + pause * int(loudness.reshape(-1, pause).sum(axis=1).argmin()) + pause // 2
        yield Sound(samples[:cut], sound.rate)
        samples = samples[cut:]
    yield Sound(samples, sound.rate)


def _figures(logits: Tensor) -> Tensor:  # (steps, 3), as in a `Token`
    log_probs = logits.log_softmax(dim=1)
    best, second = log_probs.topk(2).values.T
    return torch.stack([best, -(log_probs.exp() * log_probs).sum(dim=1), best - second], dim=1)


def _joined(figures: Sequence[Tensor]) -> Tensor:  # several tokens' as one's, (3,) each
    own, entropy, lead = torch.stack([*figures]).T
    return torch.stack([own.sum(), entropy.mean(), lead.min()])


def _words(tokens: list[Token], *, is_first: bool) -> list[list[Token]]:
    """A word starts at a space or, in a script without any, at each character."""
    words: list[list[Token]] = []
    waiting: list[Token] = []
    if tokens and not is_first and not regex.match(rf"\s|{UNSPACED}", tokens[0].text):
        tokens = [tokens[0]._replace(text=f" {tokens[0].text}"), *tokens[1:]]
    for token in tokens:
        if not pieces(token.text):
            is_trailing = words and not waiting and not token.text[:1].isspace()
            (words[-1] if is_trailing else waiting).append(token)
        elif waiting or not words or regex.match(rf"\s|{UNSPACED}", token.text):
            words.append([*waiting, token])
            waiting = []
        else:
            words[-1].append(token)
    return [*words[:-1], words[-1] + waiting] if words else []


def _units(words: list[list[Token]], seconds: float) -> Tensor:
    """Whether a comma follows says nothing of a word, so only the tokens that spell it count."""
    texts = ["".join(token.text for token in word) for word in words]
    spelling = [[token for token in word if pieces(token.text)] for word in words]
    own, entropy, lead = torch.stack([_joined([x.figures for x in word]) for word in spelling]).T
    odds, keys = log_odds(own), [" ".join(pieces(each)) for each in texts]
    counts, places = Counter(keys), torch.arange(len(words))
    sizes = [
        [len(tokens), 1 + len(key), counts[key]] for tokens, key in zip(spelling, keys, strict=True)
    ]
    statistics = [
        *(odds, entropy, lead, *torch.tensor(sizes).log().T),
        *(odds[(places + step).clamp(0, len(words) - 1)] for step in (-1, 1)),
        *(each.mean().expand(len(words)) for each in (odds, entropy)),
        torch.full_like(odds, math.log(len(words) / seconds)),
        *((places == end).float() for end in (0, len(words) - 1)),
    ]
    spelt = np.array([each.encode() for each in texts], dtype=f"S{WORD_BYTES}").view(np.uint8)
    states = torch.stack([torch.stack([x.state for x in word]).mean(dim=0) for word in spelling])
    details = torch.tensor(spelt).view(len(words), -1)
    return torch.cat([torch.stack(statistics, dim=1), details, normalize(states)], dim=1)

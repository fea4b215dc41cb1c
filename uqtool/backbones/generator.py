"""Models that write text: generation, and the probabilities of given tokens."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, Field
from torch import Tensor

from uqtool.backbones.batching import PaddingCheck, Positions, Tokens, by_length, padded
from uqtool.backbones.loading.entry import explaining_failure, placed
from uqtool.backbones.loading.locate import ModelFiles
from uqtool.backbones.precision import without_tf32
from uqtool.backbones.preprocessing import Batch, TextPreprocessor
from uqtool.backbones.spec import BackboneSpec, Runtime
from uqtool.errors import InputError
from uqtool.memory import BackOff
from uqtool.messages import listing
from uqtool.options.groups import GenerationOptions

IGNORED = -100
GENERATED_TOKENS = {"cpu": 16_384, "cuda": 131_072}  # input tokens × beams in a batch
SCORED_TOKENS = {"cpu": 1024, "cuda": 8192}  # each has a logit for the whole vocabulary
MOST_ROWS = {"cpu": 32, "cuda": 128}
REMEMBERED_BYTES = 2**30
DEFAULT_NEW_TOKENS = 64
WITH_LOGITS = {"output_logits": True, "return_dict_in_generate": True}
SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
# Of a model's own generation settings, those that decide its likeliest text. The first two kinds
# read the input's tokens, with the padding (for `repetition_penalty`, in transformers 5.18).
READ_THE_PROMPT = ("min_length", "repetition_penalty", "no_repeat_ngram_size")
READ_THE_SOURCE = ("encoder_repetition_penalty", "encoder_no_repeat_ngram_size")
DECODING = (
    *READ_THE_PROMPT,
    *READ_THE_SOURCE,
    *("max_length", "max_new_tokens", "min_new_tokens", "forced_eos_token_id", "num_beams"),
    *("early_stopping", "length_penalty", "exponential_decay_length_penalty", "sequence_bias"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "renormalize_logits"),
)


class Generation(BaseModel, extra="forbid", frozen=True):
    prefix: str = ""
    settings: dict[str, Any] = {}  # keywords of transformers' `generate`
    # Of the token probabilities; None to fit one on the scored rows. The manifest has its own.
    temperature: float | None = Field(default=1.0, exclude=True)

    def overridden(self, options: GenerationOptions, located: ModelFiles) -> "Generation":
        names = ("num_beams", "max_new_tokens", "min_new_tokens")
        given = {name: value for name in names if (value := getattr(options, name)) is not None}
        settings = self.settings | given
        if given.get("min_new_tokens", 0) > settings.get("max_new_tokens", float("inf")):
            raise InputError("--min-new-tokens is above --max-new-tokens. Lower it.")
        source = located.base or located
        own = source.json("generation_config.json") | settings
        most = given.get("max_new_tokens", float("inf"))
        if "min_new_tokens" in given or own.get("min_length", 0) > most:
            settings["min_length"] = 0  # the model's own minimum would overrule the options
        room = source.json("config.json").get("max_position_embeddings")
        if room and given.get("max_new_tokens", 0) >= room:
            raise InputError(f"--max-new-tokens must be below this model's {room} positions.")
        prefix = self.prefix if options.prefix is None else options.prefix
        return Generation(prefix=prefix, settings=settings)


class TokenScores(NamedTuple):
    nll: NDArray[np.float64]  # of each given token
    confidence: NDArray[np.float64]  # of the likeliest token in its place
    correct: NDArray[np.bool_]


def generator_class(located: ModelFiles) -> str | None:
    """Name the class of transformers that loads this model with its language head, if any."""
    config = (located.base or located).json("config.json")
    endings = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MTModel")
    names = config.get("architectures") or ()
    writes = any(name.endswith(endings) for name in names)
    classifies = located.json("adapter_config.json").get("task_type") == "SEQ_CLS"
    if located.modality != "text" or not writes or classifies:
        return None
    if any(name.endswith(endings[:2]) for name in names):
        return "AutoModelForCausalLM"
    sees = "vision_config" in config and not config.get("is_encoder_decoder")
    return "AutoModelForImageTextToText" if sees else "AutoModelForSeq2SeqLM"


def is_causal(located: ModelFiles) -> bool:
    return generator_class(located) not in (None, "AutoModelForSeq2SeqLM")


def load_generator(spec: BackboneSpec, located: ModelFiles, runtime: Runtime) -> "Generator":
    from uqtool.backbones.loading.pretrained import read_model

    with explaining_failure(spec):
        kind = str(generator_class(located))
        network, preprocessor, missing = read_model(kind, spec, located, runtime)
    if missing:
        raise InputError(
            f"The files of {spec.model} lack {listing(sorted(missing), 4)}, so it would write at "
            "random. Save the whole model again."
        )
    assert isinstance(preprocessor, TextPreprocessor)
    generator = Generator(network, preprocessor, runtime)  # checks a small model in float32
    placed(network, runtime)
    return generator


class Generator:
    def __init__(self, network: Any, preprocessor: TextPreprocessor, runtime: Runtime) -> None:
        from transformers import GenerationConfig

        self.network, self.preprocessor, self.runtime = network, preprocessor, runtime
        self.is_causal = not network.config.is_encoder_decoder
        self.settings: dict[str, Any] = {}
        # While this is set, it stands for the encoder's state, and its outputs are reused.
        self.encoder_state: Hashable | None = None
        self._encoded: OrderedDict[Hashable, Tensor] = OrderedDict()
        self.back_off = BackOff()
        if not self.is_causal and not hasattr(network, "_reorder_cache"):
            network._reorder_cache = _reorder_beams  # transformers' hook, after each step
        # `generate` takes whatever a call leaves unset from here, so this holds only token ids.
        own = network.generation_config.to_dict()
        self._decoding = {name: own[name] for name in DECODING if own.get(name) is not None}
        ids = (*SPECIAL_TOKENS, *["forced_bos_token_id"] * (not self.is_causal))  # the language
        network.generation_config = GenerationConfig(**{name: own.get(name) for name in ids})
        probes = preprocessor.probe_tokens()
        self._scoring = PaddingCheck(network, self._read_through, probes)
        self._writing = PaddingCheck(network, self._write_two_tokens, probes)

    def batches(self, texts: Sequence[str], *, generating: bool) -> Iterator[list[int]]:
        """Yield positions in batches of similar length, the longest first."""
        device, preprocessor = self.network.device.type, self.preprocessor
        lengths = np.array(preprocessor.lengths([(text,) for text in texts]), dtype=np.int64)
        beams = self._setting("num_beams") or 1
        budget = GENERATED_TOKENS[device] // beams if generating else SCORED_TOKENS[device]
        names = (*READ_THE_SOURCE, *READ_THE_PROMPT * self.is_causal) * generating
        pads = all(self._setting(x) in (None, int(x.endswith("penalty"))) for x in names)
        size = self.runtime.batch_size

        def tokens(row: int) -> Tokens:
            if generating and self.is_causal:
                return self._prompts([texts[row]])[0]
            return preprocessor([(texts[row],)])["input_ids"][0].tolist()

        planned = by_length(lengths, budget, MOST_ROWS[device], size=size, pads=pads)
        return (each.tolist() for each in self.checked(planned, lengths, tokens, generating))

    def checked(
        self,
        batches: list[Positions],
        lengths: Positions,
        tokens: Callable[[int], Tokens],
        generating: bool,
    ) -> list[Positions]:
        """Return the batches, or single rows if a batch would change a row's result.

        Inputs of one length would not do: their targets differ, and RWKV mixes even those.
        """
        check = self._writing if generating else self._scoring
        if self._scoring.has_passed and check.allows(batches, lengths, tokens):
            return batches
        return [row for batch in batches for row in batch[:, None]]

    def pad(self, rows: Sequence[Tokens], *, generating: bool = False) -> Batch:
        """Only a prompt that is to be continued is padded on the left."""
        side = "left" if generating and self.is_causal else "right"
        return padded(rows, self.preprocessor.tokenizer.pad_token_id, self.network.device, side)

    @without_tf32()
    def write(self, batch: dict[str, Any], **settings: Any) -> Any:
        """Run transformers' `generate`, which is plainly greedy unless `settings` say otherwise."""
        pad = self.preprocessor.tokenizer.pad_token_id
        return self.network.generate(**batch, **{"pad_token_id": pad} | settings)

    @torch.no_grad()
    def generate(self, texts: Sequence[str]) -> list[str]:
        """Return the output for each text of one batch; for a causal model, its continuation."""
        parts = self.back_off(lambda part: self._generate(texts[part]), len(texts))
        return [text for part in parts for text in part]

    @torch.no_grad()
    def token_scores(
        self, texts: Sequence[str], targets: Sequence[str] | None, temperatures: Any = 1.0
    ) -> list[TokenScores]:
        """Score `targets` given `texts`, or with none, the texts themselves.

        `temperatures` is one number, or one for each text.
        """
        scales = np.broadcast_to(temperatures, len(texts)).tolist()

        def score(part: slice) -> list[TokenScores]:
            logits, labels = self.logits(texts[part], targets and targets[part])
            return [_scores(*row) for row in zip(logits, labels, scales[part], strict=True)]

        return [row for part in self.back_off(score, len(texts)) for row in part]

    @without_tf32()
    def logits(self, texts: Sequence[str], targets: Sequence[str] | None) -> tuple[Tensor, Tensor]:
        """Run with teacher forcing. Return the logits, and the tokens that they should predict."""
        if self.is_causal:
            return self._causal_logits(texts, targets)
        encoded = self.preprocessor.tokenizer(
            text_target=list(targets or ()),
            truncation=True,
            max_length=self.preprocessor.max_length,
            padding=True,
            padding_side="right",
            return_tensors="pt",
        ).to(self.network.device)
        labels = encoded["input_ids"].masked_fill(encoded["attention_mask"] == 0, IGNORED)
        return self.network(**self._inputs(texts), labels=labels, use_cache=False).logits, labels

    def probe(self) -> Tensor:
        texts = list(self.preprocessor.probes()[0])
        return self.logits(texts, None if self.is_causal else texts)[0]

    @torch.no_grad()
    @without_tf32()
    def cache_error(self) -> float:
        """Return the share by which the KV cache moves the logits of a few generated tokens."""
        inputs = self._inputs(self.preprocessor.probes()[0])
        written = self.write(inputs, min_new_tokens=3, max_new_tokens=3, **WITH_LOGITS)
        cached, tokens = torch.stack(written.logits, dim=1), written.sequences[:, :-1]
        given = {"input_ids": tokens} if self.is_causal else inputs | {"decoder_input_ids": tokens}
        whole = self.network(**given, use_cache=False).logits[:, -cached.shape[1] :]
        return float((cached - whole).abs().max() / whole.abs().max())

    def _read_through(self, rows: Sequence[Tokens]) -> list[Tensor]:
        """Return each row's outputs under teacher forcing."""
        batch = self.pad(rows)
        if self.is_causal:  # without the head, whose logits for long rows could fill the memory
            outputs = self.network.base_model(**batch, use_cache=False)[0]
        else:
            rows = [row[: 2 + len(row) % 7] for row in rows]  # short targets that differ in length
            given = self.pad(rows)["input_ids"]
            outputs = self.network(**batch, decoder_input_ids=given, use_cache=False).logits
        return [each[: len(row)] for each, row in zip(outputs, rows, strict=True)]

    def _write_two_tokens(self, rows: Sequence[Tokens]) -> Tensor:  # (rows, 2, vocabulary)
        """The tokens are forced, or rounding could break a tie one way alone and another here."""
        word = self.preprocessor.probe_tokens()[0][1:2]
        written = self.write(
            self.pad(rows, generating=True),
            max_new_tokens=2,
            logits_processor=[lambda _, x: x.index_fill(1, x.new_tensor(word).long(), 1e9)],
            **WITH_LOGITS,
        )
        return torch.stack(written.logits, dim=1)

    def _causal_logits(
        self, texts: Sequence[str], targets: Sequence[str] | None
    ) -> tuple[Tensor, Tensor]:
        tokenizer = self.preprocessor.tokenizer
        if targets is None:
            batch, starts = self._inputs(texts), [1] * len(texts)
        else:
            prompts = self._prompts(texts)
            endings = tokenizer(list(targets), add_special_tokens=False)["input_ids"]
            limit = self.preprocessor.max_length
            whole = [(a + b)[:limit] for a, b in zip(prompts, endings, strict=True)]
            batch, starts = self.pad(whole), [len(each) for each in prompts]
        tokens = batch["input_ids"]
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        scored = batch["attention_mask"].bool() & (positions >= tokens.new_tensor(starts)[:, None])
        logits = self.network(**batch, use_cache=False).logits
        return logits[:, :-1], tokens.masked_fill(~scored, IGNORED)[:, 1:]

    def _generate(self, texts: Sequence[str]) -> list[str]:
        tokenizer, settings = self.preprocessor.tokenizer, self._decoding | self.settings
        if self.is_causal:
            batch = self.pad(self._prompts(texts), generating=True)
        else:
            batch = self._inputs(texts)
        if self.is_causal or not (self._setting("max_length") or self._setting("max_new_tokens")):
            settings["max_new_tokens"] = self._new_tokens()
        tokens = self.write(batch, **settings | {"num_return_sequences": 1})
        start = batch["input_ids"].shape[1] if self.is_causal else 0
        outputs = tokenizer.batch_decode(tokens[:, start:], skip_special_tokens=True)
        return outputs if self.is_causal else [each.strip() for each in outputs]

    def _new_tokens(self) -> int:
        wanted = self._setting("max_new_tokens") or DEFAULT_NEW_TOKENS
        return min(wanted, self.preprocessor.max_length - 1) if self.is_causal else wanted

    def _prompts(self, texts: Sequence[str]) -> list[list[int]]:
        """A prompt that is too long loses its start, since the model continues from its end."""
        room = self.preprocessor.max_length - self._new_tokens()
        prefixed = [self.preprocessor.prefix + text for text in texts]
        return [ids[-room:] for ids in self.preprocessor.tokenizer(prefixed)["input_ids"]]

    def _inputs(self, texts: Sequence[str]) -> dict[str, Any]:
        encoded = self.preprocessor([(text,) for text in texts])
        batch = {
            name: encoded[name].to(self.network.device) for name in ("input_ids", "attention_mask")
        }
        if self.is_causal or self.encoder_state is None:
            return batch
        key = (self.encoder_state, tuple(texts))
        if key not in self._encoded:
            self._encoded[key] = self.network.get_encoder()(**batch).last_hidden_state
        self._encoded.move_to_end(key)
        hidden: Any = self._encoded[key]
        while sum(each.nbytes for each in self._encoded.values()) > REMEMBERED_BYTES:
            self._encoded.popitem(last=False)
        from transformers.modeling_outputs import BaseModelOutput

        return {**batch, "encoder_outputs": BaseModelOutput(last_hidden_state=hidden)}

    def _setting(self, name: str) -> Any:
        return self.settings.get(name, self._decoding.get(name))


def _reorder_beams(cache: Any, beams: torch.LongTensor) -> Any:
    """A beam is only ever replaced by one of its own row, which has the same cross-attention keys.

    Copying those too, as transformers does, takes half of a beam search over long inputs.
    """
    getattr(cache, "self_attention_cache", cache).reorder_cache(beams)
    return cache


def _scores(logits: Tensor, labels: Tensor, temperature: float) -> TokenScores:
    """`logits` is (tokens, vocabulary)."""
    real = labels != IGNORED
    log_probs, labels = logits[real].float().div_(temperature).log_softmax(dim=1), labels[real]
    top, predicted = log_probs.max(dim=1)
    nll = -log_probs.gather(1, labels[:, None])[:, 0]
    return TokenScores(
        nll.double().cpu().numpy(),
        top.double().exp().cpu().numpy(),
        (predicted == labels).cpu().numpy(),
    )

"""Models that write text: generation, and the probabilities of given tokens."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from uqtool.backbones.loading.load import explaining_failure, placed
from uqtool.backbones.loading.locate import Located
from uqtool.backbones.precision import without_tf32
from uqtool.backbones.preprocessing import Batch, TextPreprocessor
from uqtool.backbones.spec import BackboneSpec, Runtime
from uqtool.errors import InputError
from uqtool.messages import listing
from uqtool.retries import BackOff

IGNORED = -100
GENERATED_TOKENS = {"cpu": 16_384, "cuda": 131_072}  # input tokens × beams in a batch
SCORED_TOKENS = {"cpu": 1024, "cuda": 8192}  # each has a logit for the whole vocabulary
MOST_ROWS = {"cpu": 32, "cuda": 128}
REMEMBERED_BYTES = 2**30
DEFAULT_NEW_TOKENS = 64


class TokenScores(NamedTuple):
    nll: NDArray[np.float64]  # of each given token
    confidence: NDArray[np.float64]  # of the likeliest token in its place
    correct: NDArray[np.bool_]


def generator_class(located: Located) -> str | None:
    """Name the class of transformers that loads this model with its language head, if any."""
    config = (located.base or located).json("config.json")
    endings = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MTModel")
    names = config.get("architectures") or ()
    writes = any(name.endswith(endings) for name in names)
    classifies = located.json("adapter_config.json").get("task_type") == "SEQ_CLS"
    if located.modality != "text" or not writes or classifies:
        return None
    is_causal = any(name.endswith(endings[:2]) for name in names)
    return "AutoModelForCausalLM" if is_causal else "AutoModelForSeq2SeqLM"


def is_causal(located: Located) -> bool:
    return generator_class(located) == "AutoModelForCausalLM"


def load_generator(spec: BackboneSpec, located: Located, runtime: Runtime) -> "Generator":
    import transformers

    from uqtool.backbones.loading.pretrained import read_config, read_network, read_preprocessor

    with explaining_failure(spec):
        config, kind = (
            read_config(located, runtime),
            getattr(transformers, str(generator_class(located))),
        )
        network, missing = read_network(kind, located, runtime, config)
        preprocessor = read_preprocessor(spec, located, runtime, network)
    if missing:
        raise InputError(
            f"The files of {spec.model} lack {listing(sorted(missing), 4)}, so it would write at "
            "random. Save the whole model again."
        )
    assert isinstance(preprocessor, TextPreprocessor)
    return Generator(placed(network, runtime), preprocessor, runtime)


class Generator:
    def __init__(self, network: Any, preprocessor: TextPreprocessor, runtime: Runtime) -> None:
        self.network, self.preprocessor, self.runtime = network, preprocessor, runtime
        self.is_causal = not network.config.is_encoder_decoder
        self.settings: dict[str, Any] = {}
        # While this is set, it stands for the encoder's state, and its outputs are reused.
        self.encoder_state: Hashable | None = None
        self._encoded: OrderedDict[Hashable, Tensor] = OrderedDict()
        self.back_off = BackOff()
        if not self.is_causal and not hasattr(network, "_reorder_cache"):
            network._reorder_cache = _reorder_beams  # transformers' hook, after each step

    def batches(self, texts: Sequence[str], *, generating: bool) -> Iterator[list[int]]:
        """Yield positions in batches of similar length, the longest first."""
        device = self.network.device.type
        lengths = np.array(self.preprocessor.lengths([(text,) for text in texts]))
        beams = self._setting("num_beams") or 1
        budget = GENERATED_TOKENS[device] // beams if generating else SCORED_TOKENS[device]
        order = np.argsort(-lengths, kind="stable").tolist()
        while order:
            fitting = min(budget // max(lengths[order[0]], 1), MOST_ROWS[device])
            size = self.runtime.batch_size or max(1, fitting)
            yield order[:size]
            order = order[size:]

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
        texts = [text for (text,) in self.preprocessor.probes()[:1]]
        inputs, shared = (
            self._inputs(texts),
            {"pad_token_id": self.preprocessor.tokenizer.pad_token_id},
        )
        shared |= {"do_sample": False, "num_beams": 1, "min_length": 0, "max_new_tokens": 3}
        shared |= {"min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        written = self.network.generate(**inputs, **shared, use_cache=True)
        cached, tokens = torch.stack(written.logits, dim=1), written.sequences[:, :-1]
        given = {"input_ids": tokens} if self.is_causal else inputs | {"decoder_input_ids": tokens}
        whole = self.network(**given, use_cache=False).logits[:, -cached.shape[1] :]
        return float((cached - whole).abs().max() / whole.abs().max())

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
            batch, starts = self._pad(whole, "right"), [len(each) for each in prompts]
        tokens = batch["input_ids"]
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        scored = batch["attention_mask"].bool() & (positions >= tokens.new_tensor(starts)[:, None])
        logits = self.network(**batch, use_cache=False).logits
        return logits[:, :-1], tokens.masked_fill(~scored, IGNORED)[:, 1:]

    @without_tf32()
    def _generate(self, texts: Sequence[str]) -> list[str]:
        tokenizer = self.preprocessor.tokenizer
        batch = self._pad(self._prompts(texts), "left") if self.is_causal else self._inputs(texts)
        settings = {"do_sample": False, "pad_token_id": tokenizer.pad_token_id, **self.settings}
        if self.is_causal or not (self._setting("max_length") or self._setting("max_new_tokens")):
            settings["max_new_tokens"] = self._new_tokens()
        tokens = self.network.generate(**batch, **settings, num_return_sequences=1)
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

    def _pad(self, tokens: list[list[int]], side: str) -> Batch:
        pad = self.preprocessor.tokenizer.pad
        padded = pad({"input_ids": tokens}, padding_side=side, return_tensors="pt")
        return dict(padded.to(self.network.device))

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
        return self.settings.get(name, getattr(self.network.generation_config, name, None))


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

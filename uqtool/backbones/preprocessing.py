"""From decoded inputs to the tensors that a network takes, by the checkpoint's own recipe."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

Batch = dict[str, Tensor]
LONGEST_SOUND = 30  # seconds

CLOCK = "strftime_now"  # a template's only way to learn the date
FIXED_DATE = "2024-07-26"  # where none is stored; Llama 3's own, for want of a clock
DIRECTIVES = "aAbBcdDeFHIjmMpSTxXyYzZ"


@dataclass(kw_only=True)
class Preprocessor:
    settings: dict[str, Any]  # for the checkpoint and the report
    # Rows of different sizes share a batch only where padding is known to change nothing.
    padding: Literal["right", "left", "none"] = "right"

    def __call__(self, items: Sequence[Any]) -> Batch:
        raise NotImplementedError

    def probes(self) -> list[Any]:
        """Return made-up inputs of different sizes, with which to examine a network."""
        raise NotImplementedError

    def is_cut(self, items: Sequence[Any]) -> list[bool]:
        return [False] * len(items)


@dataclass(kw_only=True)
class ImagePreprocessor(Preprocessor):
    transform: Callable[[list[Image.Image]], Mapping[str, Any]]
    grey: bool = False

    def __call__(self, items: Sequence[Image.Image]) -> Batch:
        images = [image.convert("L") for image in items] if self.grey else list(items)
        return {k: v for k, v in self.transform(images).items() if isinstance(v, Tensor)}

    def probes(self) -> list[Image.Image]:
        noise = np.random.default_rng(0).integers(256, size=(2, 9, 9, 3), dtype=np.uint8)
        return [
            Image.fromarray(noise[0]).resize((96, 64)),
            Image.fromarray(noise[1]).resize((64, 64)),
        ]

    def pixel_range(self) -> tuple[Tensor, Tensor]:  # (channels, 1, 1) each
        """Return what black and white become, which sets the size of one pixel level."""
        images = [Image.new("RGB", (64, 64), colour) for colour in ("black", "white")]
        pixels = self(images)["pixel_values"]
        black, white = pixels[:, :, pixels.shape[2] // 2, pixels.shape[3] // 2, None, None]
        return black, white


@dataclass(kw_only=True)
class TextPreprocessor(Preprocessor):
    tokenizer: Any
    max_length: int
    prefix: str = ""
    lower_case: bool = False
    fewest_tokens: int = 1
    template: Callable[[Sequence[str]], str] | None = None  # adds the prefix and special tokens

    def __call__(self, items: Sequence[tuple[str, ...]]) -> Batch:
        side = "left" if self.padding == "left" else "right"
        encoded = self._encode(items, self.max_length, padding=True, padding_side=side)
        return {name: torch.from_numpy(np.array(values)) for name, values in encoded.items()}

    def probes(self) -> list[tuple[str, ...]]:
        return [
            ("the cat sat on the mat , and then the dog ran to the old red barn .",),
            ("a dog ran to the barn",),
            ("the old dog sat on a mat",),  # padding may be harmless only at even lengths
        ]

    def probe_tokens(self) -> list[list[int]]:
        """Return the probes' tokens, with room for one more."""
        return self._encode(self.probes(), max(1, self.max_length - 1))["input_ids"]

    def lengths(self, items: Sequence[tuple[str, ...]]) -> list[int]:
        """Return each row's tokens, counting to one past the limit."""
        return [len(ids) for ids in self._encode(items, self.max_length + 1)["input_ids"]]

    def _encode(self, items: Sequence[tuple[str, ...]], limit: int, **padding: Any) -> Any:
        first, *second = (
            [text.lower() if self.lower_case else text for text in column]
            for column in zip(*items, strict=True)
        )
        if self.template is None:
            columns = [[self.prefix + text for text in first], *second]
        else:
            columns = [list(map(self.template, zip(first, *second, strict=True)))]
        return self.tokenizer(
            *columns,
            add_special_tokens=self.template is None,
            truncation=True,
            max_length=limit,
            return_attention_mask=True,
            **padding,
        )


@dataclass(kw_only=True)
class SoundPreprocessor(Preprocessor):
    """Takes one clip at a time: many speech models let padding change their output."""

    extractor: Any
    padding: Literal["right", "left", "none"] = "none"

    def __call__(self, items: Sequence[tuple[Any, int]]) -> Batch:
        from scipy.signal import resample_poly

        ((samples, rate),) = items
        wanted = self.extractor.sampling_rate
        samples = resample_poly(samples[: LONGEST_SOUND * rate], wanted, rate)
        # Shorter than this, a clip would not fill the first convolutions.
        samples = np.pad(samples, (0, max(0, wanted // 10 - len(samples))))
        batch = self.extractor(
            samples, sampling_rate=wanted, return_tensors="pt", return_attention_mask=True
        )
        return {name: values for name, values in batch.items() if isinstance(values, Tensor)}

    def probes(self) -> list[tuple[Any, int]]:
        noise = np.random.default_rng(0).normal(0, 0.1, 16_000).astype(np.float32)
        return [(noise, 16_000)]

    def is_cut(self, items: Sequence[tuple[Any, int]]) -> list[bool]:
        return [len(samples) > LONGEST_SOUND * rate for samples, rate in items]


@dataclass(kw_only=True)
class TensorPreprocessor(Preprocessor):
    """For a plain module, whose caller prepares the inputs."""

    example: Any

    def __call__(self, items: Sequence[Any]) -> Batch:
        batch = torch.utils.data.default_collate(list(items))
        return dict(batch) if isinstance(batch, Mapping) else {"": batch}

    def probes(self) -> list[Any]:
        return [self.example]


def render(
    tokenizer: Any,
    turns: Sequence[tuple[str, ...]],  # a role, a text, and perhaps further fields as JSON
    date: str | None = None,
    *,
    in_parts: bool = False,  # as models that also read images may want their messages
    **options: Any,
) -> str:
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text}
        | (json.loads(more[0]) if more else {})
        for role, text, *more in turns
    ]
    template = tokenizer.get_chat_template()
    if CLOCK in template:
        template = _stopped_clock(date or FIXED_DATE) + template
    return tokenizer.apply_chat_template(
        messages, chat_template=template, tokenize=False, **options
    )


@cache
def _stopped_clock(date: str) -> str:
    """Return a macro that hides the clock: transformers lets no function through to a template."""
    values = {code: datetime.fromisoformat(date).strftime(f"%{code}") for code in DIRECTIVES}
    values |= {f"-{code}": text.lstrip("0 ") or "0" for code, text in values.items()}
    filters = "".join(f"|replace('%{code}', {text!r})" for code, text in values.items())
    return "{% macro " + CLOCK + "(format) %}{{ format" + filters + " }}{% endmacro %}\n"

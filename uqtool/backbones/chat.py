"""Filling in a chat template, so that the same messages give the same text on any day."""

from collections.abc import Sequence
from datetime import datetime
from functools import cache
from typing import Any

CLOCK = "strftime_now"  # a template's only way to learn the date
FIXED_DATE = "2024-07-26"  # where none is stored; Llama 3's own, for want of a clock
DIRECTIVES = "aAbBcdDeFHIjmMpSTxXyYzZ"


def render(
    tokenizer: Any,
    turns: Sequence[tuple[str, str]],
    date: str | None = None,
    *,
    in_parts: bool = False,  # as models that also read images may want their messages
    **options: Any,
) -> str:
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text}
        for role, text in turns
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

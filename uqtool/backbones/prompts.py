"""From a question to the tokens that a model is given, within its length."""

import re
from typing import Any, NamedTuple

from uqtool.backbones.loading.locate import Located
from uqtool.errors import InputError
from uqtool.texts import LETTERS, Question


class Prompt(NamedTuple):
    tokens: list[int]
    answer: list[int]  # those of an answer that was given
    choices: int
    is_cut: bool


def has_chat_template(located: Located) -> bool:
    return any(
        (each.folder / "chat_template.jinja").exists()
        or each.json("tokenizer_config.json").get("chat_template")
        for each in filter(None, (located, located.base))
    )


class Prompter:
    def __init__(
        self, tokenizer: Any, limit: int, *, is_causal: bool, chat: bool, new_tokens: int
    ) -> None:
        self.tokenizer, self.limit, self.new_tokens = tokenizer, limit, new_tokens
        self.is_causal, self.chat = is_causal, chat
        special = [str(each) for each in tokenizer.added_tokens_decoder.values() if each.special]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def __call__(self, question: Question, where: str) -> Prompt:
        answer = [] if question.answer is None else self._answer(question)
        wanted = 0 if question.choices else len(answer) or self.new_tokens
        room = self.limit - wanted * self.is_causal
        tokens, is_cut = self._tokens(question), False
        while len(tokens) > room and question.context:
            kept = 1 - (len(tokens) - room) / len(self._plain(question.context) or [0])
            context = question.context[: max(0, int(kept * len(question.context)) - 1)]
            question = question._replace(context=context)
            tokens, is_cut = self._tokens(question), True
        if len(tokens) > room or len(answer) > self.limit:
            raise InputError(
                f"{where}: the prompt has {len(tokens)} tokens and its answer {wanted}, but the "
                f"model reads {self.limit}, and only a column named context is ever cut. Shorten "
                "the row, or change --max-length or --max-new-tokens."
            )
        return Prompt(tokens, answer, len(question.choices), is_cut)

    def letters(self, count: int) -> list[list[int]]:
        """Return the tokens that spell each letter, with a space before it or not."""
        found = []
        for letter in LETTERS[:count]:
            spellings = self._plain(letter), self._plain(f" {letter}")
            found.append(sorted({x[0] for x in spellings if len(x) == 1} or {spellings[0][-1]}))
        if len({token for each in found for token in each}) < sum(map(len, found)):
            raise InputError("This model's tokenizer does not tell the choices' letters apart.")
        return found

    def _tokens(self, question: Question) -> list[int]:
        text = question.before + question.context + question.after
        if not self.chat:
            tokens = self.tokenizer(text)["input_ids"]
            is_closed = self.is_causal and tokens[1:] and tokens[-1] == self.tokenizer.eos_token_id
            return tokens[:-1] if is_closed else tokens
        from jinja2 import TemplateError

        turns = (*question.history, ("user", text))
        messages = [{"role": role, "content": self._as_text(each)} for role, each in turns]
        try:
            text = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
        except TemplateError as error:
            raise InputError(
                f"The model's chat template refuses these messages ({error}). Change them, or "
                "write the prompt yourself with --prompt."
            ) from error
        return self._plain(text + "Answer:" * bool(question.choices))

    def _answer(self, question: Question) -> list[int]:
        """It ends as the model would end it."""
        text = self._as_text(question.answer or "")
        if not self.is_causal:
            return self.tokenizer(text_target=text)["input_ids"]
        if self.chat:
            return [*self._plain(text), self.tokenizer.eos_token_id]
        tokens = self._plain(" " * (not str(question)[-1].isspace()) + text + "\n")
        return tokens or [self.tokenizer.eos_token_id]

    def _as_text(self, text: str) -> str:
        """A zero-width space keeps a user's text from spelling a token that would end the turn."""
        return self._special.sub(lambda found: f"{found[0][0]}\u200b{found[0][1:]}", text)

    def _plain(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

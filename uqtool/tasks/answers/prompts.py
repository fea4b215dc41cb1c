"""From a question to the tokens that a model is given, within its length."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from jinja2 import TemplateError

from uqtool.backbones.loading.locate import ModelFiles, chat_template
from uqtool.backbones.preprocessing import render
from uqtool.errors import InputError
from uqtool.tasks.answers.grading import REASONING_ENDS, REASONING_STARTS
from uqtool.tasks.answers.rows import LETTERS, Question

ASKED, SAID = ("user", "Question"), ("assistant", "Zyx")  # turns that show a template's form


class Prompt(NamedTuple):
    tokens: list[int]
    answer: list[int]  # those of an answer that was given
    choices: int
    is_cut: bool


def template_of(located: ModelFiles) -> str:
    return "".join(chat_template(each.folder) for each in filter(None, (located, located.base)))


class Prompter:
    def __init__(
        self,
        tokenizer: Any,
        limit: int,
        *,
        is_causal: bool,
        chat: bool,
        new_tokens: int,
        date: str | None,
        loader: int,
        whole_turn: bool = False,
    ) -> None:
        self.tokenizer, self.limit, self.new_tokens = tokenizer, limit, new_tokens
        self.is_causal, self.chat, self.date = is_causal, chat, date
        self.ends = {tokenizer.eos_token_id}
        self.stops_at_a_line = not whole_turn
        self.forced_start = ""  # of reasoning, with which some templates end the prompt
        self._opening, self._ending, self._in_parts = "", [tokenizer.eos_token_id], False
        if chat:  # a template that wants each message in parts may drop a plain text silently
            with suppress(TemplateError):
                self._in_parts = SAID[1] not in self._render([("user", SAID[1])])
        if chat and is_causal and loader > 2:
            with suppress(TemplateError):
                self._follow_the_template()
        added = tokenizer.added_tokens_decoder.items()
        special = [str(each) for token, each in added if each.special or token in self.ends]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def __call__(self, question: Question, where: str) -> Prompt:
        answer = [] if question.answer is None else self._answer(question)
        wanted = 0 if question.choices else len(answer) or self.new_tokens
        room = self.limit - wanted * self.is_causal
        tokens, is_cut = self._tokens(question, where), False
        while len(tokens) > room and question.context:
            kept = 1 - (len(tokens) - room) / len(self._plain(question.context) or [0])
            context = question.context[: max(0, int(kept * len(question.context)) - 1)]
            question = question._replace(context=context)
            tokens, is_cut = self._tokens(question, where), True
        if len(tokens) > room or len(answer) > self.limit:
            raise InputError(
                f"{where}: the prompt has {len(tokens)} tokens and its answer {wanted}, but the "
                f"model reads {self.limit}, and only a column named context is ever cut. Shorten "
                "the row, or change --max-length or --max-new-tokens."
            )
        if not tokens:
            raise InputError(f"{where}: the prompt has no tokens. Give it some text.")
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

    def _tokens(self, question: Question, where: str) -> list[int]:
        text = question.before + question.context + question.after
        if not self.chat:
            tokens = self.tokenizer(text)["input_ids"]
            is_closed = self.is_causal and tokens[1:] and tokens[-1] == self.tokenizer.eos_token_id
            return tokens[:-1] if is_closed else tokens
        turns = [*question.history, ("user", text)] if text else question.history
        turns = [(role, *map(self._as_text, parts)) for role, *parts in turns]
        try:
            text = self._render(turns, add_generation_prompt=True)
        except TemplateError as error:
            raise InputError(
                f"{where}: the model's chat template refuses these messages ({error}). Change "
                "them, or write the prompt yourself with --prompt."
            ) from error
        return self._plain(f"{text}Answer:" if question.choices else text)

    def _render(self, turns: Sequence[tuple[str, ...]], **options: Any) -> str:
        options |= {"in_parts": self._in_parts, "enable_thinking": False}
        return render(self.tokenizer, turns, self.date, **options)

    def _follow_the_template(self) -> None:
        """Learn the space before an answer, and its end: up to an added token or a line break."""
        prompt = self._render([ASKED], add_generation_prompt=True)
        last = REASONING_ENDS.split(prompt)[-1].rpartition(ASKED[1])[2]
        if REASONING_STARTS.search(last):
            self.forced_start = last
        # Some templates end a turn only by starting the next.
        for turns in ([ASKED, SAID], [ASKED, SAID, ASKED]):
            before, _, after = self._render(turns).partition(SAID[1])
            self._opening = " " if before == f"{prompt} " else ""
            ending = self._plain(after.partition(ASKED[1])[0].lstrip(" "))
            for count, token in enumerate(ending, 1):
                if "\n" in (text := self.tokenizer.decode(token)) or (
                    text.strip() and token in self.tokenizer.added_tokens_decoder
                ):
                    self._ending = ending[:count]
                    self.ends |= {token} if "\n" not in text else set()
                    self.stops_at_a_line |= "\n" in text
                    return

    def _answer(self, question: Question) -> list[int]:
        """It ends as the model would end it."""
        text = self._as_text(question.answer or "")
        if not self.is_causal:
            return self.tokenizer(text_target=text)["input_ids"]
        if self.chat:
            lead = ":" if self._opening else ""  # a tokenizer may add a space to a text's start
            return self._plain(lead + self._opening + text)[len(self._plain(lead)) :] + self._ending
        tokens = self._plain(f"{text}\n" if str(question)[-1].isspace() else f" {text}\n")
        return tokens or [self.tokenizer.eos_token_id]

    def _as_text(self, text: str) -> str:
        """A zero-width space keeps a user's text from spelling a token that would end the turn."""
        return self._special.sub(lambda found: f"{found[0][0]}\u200b{found[0][1:]}", text)

    def _plain(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

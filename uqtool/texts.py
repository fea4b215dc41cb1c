"""The inputs of a tagger and of a model that answers, between the file and the tokenizer."""

from typing import NamedTuple

LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"


class Sentence(NamedTuple):
    text: str
    spans: tuple[tuple[int, int], ...]  # each word's, in characters

    @property
    def words(self) -> list[str]:
        return [self.text[start:end] for start, end in self.spans]

    def __str__(self) -> str:
        return self.text


class Question(NamedTuple):
    """The prompt is `before + context + after`, of which only the context may be cut."""

    before: str
    context: str = ""
    after: str = ""
    history: tuple[tuple[str, str], ...] = ()  # the role and the content of each earlier turn
    choices: tuple[str, ...] = ()  # the prompt lists them already
    answer: str | None = None  # if the user brings it

    def __str__(self) -> str:
        context = self.context if len(self.context) <= 120 else f"{self.context[:119]}…"
        return self.before + context + self.after

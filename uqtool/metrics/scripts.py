"""Choosing among sacreBLEU's tokenisers by the script that a text is in."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache
from typing import Any

HAN = re.compile("[\u3400-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f]")
# Written without spaces: kana, Thai, Lao, Tibetan, Burmese and Khmer. Korean needs MeCab otherwise.
UNSPACED = re.compile("[\u3040-\u30ff\u0e00-\u109f\u1780-\u17ff\uac00-\ud7af]")
SHARE = 0.1  # of the letters


def bleu_tokeniser(references: Iterable[str]) -> str:
    text = "".join(references)
    least = SHARE * sum(map(str.isalpha, text))
    if len(UNSPACED.findall(text)) > least:
        return "char"
    return "zh" if len(HAN.findall(text)) > least else "13a"


class AnyScript:
    """A tokeniser for rouge-score, whose own drops every letter outside a to z."""

    def tokenize(self, text: str) -> list[str]:
        stemmer, international, chinese, characters = _tokenisers()
        if text.isascii():
            return stemmer.tokenize(text)
        tokens: list[str] = []
        for word in international(unicodedata.normalize("NFKC", text).casefold()).split():
            divide = characters if UNSPACED.search(word) else chinese if HAN.search(word) else str
            for part in divide(word).split():
                if part.isascii():
                    tokens += stemmer.tokenize(part)
                elif any(unicodedata.category(each)[0] in "LMN" for each in part):
                    tokens.append(part)
        return tokens


@cache
def _tokenisers() -> tuple[Any, ...]:
    from rouge_score.tokenizers import DefaultTokenizer
    from sacrebleu.tokenizers.tokenizer_char import TokenizerChar
    from sacrebleu.tokenizers.tokenizer_intl import TokenizerV14International
    from sacrebleu.tokenizers.tokenizer_zh import TokenizerZh

    stemmer = DefaultTokenizer(use_stemmer=True)
    return stemmer, TokenizerV14International(), TokenizerZh(), TokenizerChar()

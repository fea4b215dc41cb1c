"""Whether an answer matches a reference, without case, punctuation or articles."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

import regex

from uqtool.options.values import Grade

ARTICLES = ("a", "an", "the")
LEAST_F1 = 0.5
# A number keeps its sign and its point. A script without spaces is compared by its characters.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
_WORD = regex.compile(rf"(?:(?<!\w)-)?\d+(?:\.\d+)?(?!\w)|[{_UNSPACED}]|[^\W_{_UNSPACED}]+")


def is_right(answer: str, references: Sequence[str], grade: Grade) -> bool:
    return any(_matches(answer, reference, grade) for reference in references)


def _matches(answer: str, reference: str, grade: Grade) -> bool:
    said, wanted = _words(answer), _words(reference)
    if not wanted:  # it is all punctuation
        return answer.strip() == reference.strip()
    if set(wanted) - set(ARTICLES):
        said, wanted = ([x for x in each if x not in ARTICLES] for each in (said, wanted))
    elif grade == "contains":  # a lone A would be found in any sentence
        grade = "exact"
    if grade == "f1":
        shared = (Counter(said) & Counter(wanted)).total()
        return 2 * shared >= LEAST_F1 * (len(said) + len(wanted))
    return said == wanted if grade == "exact" else f" {' '.join(wanted)} " in f" {' '.join(said)} "


def _words(text: str) -> list[str]:
    text = unicodedata.normalize("NFKC", text).casefold().replace("−", "-")
    text = regex.sub(r"(?<=\d),(?=\d{3}\b)|(?<=\b\p{L})\.(?=\p{L}\b)", "", text)  # 1,000 and U.S
    return [regex.sub(r"\.0+$", "", word) for word in _WORD.findall(text)]

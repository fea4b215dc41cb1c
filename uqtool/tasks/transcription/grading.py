"""Which words of a transcript are right, by an alignment that ignores case and punctuation."""

import unicodedata
from collections.abc import Sequence

import regex
from rapidfuzz.distance import Levenshtein

# In these scripts nothing parts the words, so each character counts as one.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
NUMBERS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen"),
    *("nineteen", "twenty"),
)
_DIGITS = {word: str(number) for number, word in enumerate(NUMBERS)}
_PIECE = regex.compile(rf"{UNSPACED}\p{{M}}*|[[\p{{L}}\p{{N}}\p{{M}}]--{UNSPACED}]+", regex.V1)


def pieces(text: str) -> list[str]:
    """Whisper's own normaliser joins words, so it cannot say which of them is wrong."""
    plain = regex.sub("['’ʼ]", "", unicodedata.normalize("NFKC", text).casefold())
    return [_DIGITS.get(each, each) for each in _PIECE.findall(plain)]


def grade(words: Sequence[str], reference: Sequence[str]) -> tuple[list[bool], int]:
    """Return whether all of each word's pieces match, and the number of edits."""
    said = [(at, piece) for at, word in enumerate(words) for piece in pieces(word)]
    codes = {piece: code for code, piece in enumerate({*reference, *(x for _, x in said)})}
    edits = Levenshtein.editops([codes[x] for x in reference], [codes[x] for _, x in said])
    wrong = {said[each.dest_pos][0] for each in edits if each.tag != "delete"}
    return [at not in wrong for at in range(len(words))], len(edits)

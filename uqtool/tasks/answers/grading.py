"""Whether a reply's final answer matches a reference: words by their letters, numbers by value."""

import math
import threading
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import regex

from uqtool.options.values import Grade

LEAST_F1 = 0.5
SECONDS_FOR_A_FORMULA = 5
REASONING_STARTS = regex.compile(r"<(?:think|thinking|reasoning)>")
REASONING_ENDS = regex.compile(r"</(?:think|thinking|reasoning)>")
_BOXED = r"\\boxed\s*(?P<braces>\{(?P<answer>(?:[^{}]|(?&braces))*)\})"
_LAST_LINE = r"(?:####|\n(?:A|(?i:(?:final )?answer)):)\s*(?P<answer>.+)\s*\Z"
_SET_APART = regex.compile(rf"{_BOXED}|{_LAST_LINE}|<answer>(?P<answer>[^<]*)")
_STATED = regex.compile(r"(?i)(?:\banswer is\b:?|\banswer\**:)[\s*]*(?P<answer>\S.*)")
_FORMULA = regex.compile(r"\\[a-zA-Z]{2}|\^|√")

_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen"
_SPELT = dict(
    zip(f"{_SMALL} fifteen sixteen seventeen eighteen nineteen".split(), range(20), strict=True)
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_SPELT |= dict(zip(_TENS, range(20, 100, 10), strict=True))
_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_MONTH = regex.compile(r"(jan|febr)uary|march|april|may|ju(ne|ly)|august|\w+[mo]ber")
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"  # compared by their characters
_TOKEN = regex.compile(
    rf"""\d+(?:[./:]\d+){{2,}} | \d+:\d+ | \d{{40,}} | \d+s\b  # a date, a version, a time, a decade
    | (?P<sign>(?<!\w)-)?[$€£]? (?:
        (?:(?P<term>\d{{1,9}})\ )?(?P<term>\d{{1,3}}/[1-9]\d{{0,9}})
        | (?P<term>(?:\d+(?:\.\d{{1,40}})?|(?<![\w.])\.\d{{1,40}})(?:[eE][+-]?\d\d?\b)?)
        | (?i:(?P<term>{"|".join(_TENS)})[- ](?=(?:{"|".join(_SMALL.split()[1:10])})\b))?
          (?i:(?P<term>{"|".join(_SPELT)})\b(?<!(?<!-)one(?=\ of\b)))
      ) (?:st\b|nd\b|rd\b|th\b)? (?i:\ (?P<scale>{"|".join(_SCALES)})\b)* (?P<percent>\ ?%)?
    | [{_UNSPACED}]
    | \p{{Lu}}{{1,2}}-(?![\w-]) | [^\W_{_UNSPACED}]+(?:[+\#]+(?!\w))?  # O- and C++ keep their signs
    | (?P<pause>[,;:.!?()\n])""",
    regex.VERBOSE,
)
_NEGATIONS = {"not", "never", "neither", "nor"}


class Word(NamedTuple):
    text: str  # a number's is its value, as a fraction
    clause: int
    values: tuple[Fraction, ...] = ()  # of a number: also without its scale, or as a share


def is_right(reply: str, references: Sequence[str], grade: Grade, question: str = "") -> bool:
    answer = _final(reply, _SET_APART, _STATED)
    return any(_matches(answer, final_reference(each), grade, question) for each in references)


def final_reference(text: str) -> str:
    """Return the result of a worked solution, and any other reference as it is."""
    return _final(text, _SET_APART)


def _final(text: str, *marks: regex.Pattern[str]) -> str:
    """Return what follows any reasoning or, of that, the last part that is marked as the answer."""
    text = REASONING_ENDS.split(text)[-1]
    if REASONING_STARTS.search(text):  # it never came to an answer
        return ""
    found = ([*each.finditer(text)] for each in marks)
    return next((each[-1]["answer"] for each in found if each), text).strip()


def _matches(answer: str, reference: str, grade: Grade, question: str) -> bool:
    if _FORMULA.search(reference):
        return answer == reference or _are_equal_formulas(answer, reference)
    wanted = _texts(reference)
    if wanted == ["a"]:  # the letter, and not the article
        answer = regex.sub(r"(?i)\ba\s+(?!(?:is|and|or)\b)(?=\w)", "", answer)
    words = _words(answer)
    said = [each.text for each in words]
    if not wanted:  # it is all punctuation
        return answer == reference
    # A Tale of Two Cities needs no article, but A positive is not B positive.
    if wanted[1:] and not any(regex.fullmatch("[b-hj-rt-z]|ab", each) for each in said):
        wanted = wanted[wanted[0] == "a" :]
        said = said[said[:1] == ["a"] :] if grade != "contains" else said
    if grade == "f1":
        shared = (Counter(said) & Counter(wanted)).total()
        return 2 * shared >= LEAST_F1 * (len(said) + len(wanted))
    if grade == "exact" or said == wanted:
        return said == wanted
    if wanted in (["yes"], ["no"]):
        return [each for each in said if each in ("yes", "no")][:1] == wanted
    asked = _texts(question)
    if len(wanted) == 1 and _words(reference)[0].values:
        if regex.fullmatch(r"\S*\\[dt]?frac\S+", answer):
            return _are_equal_formulas(answer, reference)
        return _gives_the_number(answer, words, wanted[0], asked)
    is_a_choice = len("".join(wanted)) == 1 or ("or" in asked and set(wanted) <= set(asked))
    return any(_is_asserted(words, *at, is_a_choice) for at in _places(said, wanted, reference))


def _places(said: list[str], wanted: list[str], reference: str) -> Iterator[tuple[int, int]]:
    """A date's parts may come in any order, and a person's middle names may be left out."""
    is_date = any(map(_MONTH.fullmatch, wanted)) and any(map(str.isdigit, wanted))
    is_name = regex.fullmatch(
        r"\p{Lu}\p{Ll}+(?: \p{Lu}(?:\p{Ll}+|\.)){1,2} \p{Lu}\p{Ll}+", reference
    )
    for start in range(len(said)):
        part = said[start : start + len(wanted)]
        if part == wanted or (
            is_date and set(wanted) <= set(said[start : start + len(wanted) + 1])
        ):
            yield start, start + len(wanted)
        elif is_name and part[:2] == [wanted[0], wanted[-1]]:
            yield start, start + 2


def _is_asserted(words: list[Word], start: int, end: int, is_a_choice: bool = False) -> bool:
    """One of several choices must not be named together with another, or as the lesser."""
    before = [x.text for x in words[max(start - 2, 0) : start] if x.clause == words[start].clause]
    if (_NEGATIONS & set(before) and "only" not in before) or before == ["instead", "of"]:
        return False
    after = [x.text for x in words[end : end + 1] if x.clause == words[end - 1].clause]
    return not (is_a_choice and ({"and", "or"} & {*before[-1:], *after} or before[-1:] == ["than"]))


def _gives_the_number(answer: str, words: list[Word], wanted: str, asked: list[str]) -> bool:
    """After working, only the last number counts; nor does an earlier one from the question."""
    places = [at for at, each in enumerate(words) if each.values]
    earlier = [] if "=" in answer else [at for at in places[:-1] if words[at].text not in asked]
    for at in [*earlier, *places[-1:]]:
        pairs = ((at + 1, at + 2), (at - 1, at - 2))
        is_hedged = any(other in places and words[link].text == "or" for link, other in pairs)
        if (
            Fraction(wanted) in words[at].values
            and _is_asserted(words, at, at + 1)
            and not is_hedged
        ):
            return True
    return False


@lru_cache(maxsize=2**14)  # each of a report's models is graded on the same answers
def _are_equal_formulas(answer: str, reference: str) -> bool:
    from math_verify import LatexExtractionConfig, parse, verify

    # Its time limit is a signal, which only the main thread can take.
    is_main = threading.current_thread() is threading.main_thread()
    seconds, as_latex = SECONDS_FOR_A_FORMULA if is_main else None, [LatexExtractionConfig()]
    texts = (x if "$" in x else f"${x.rstrip('.')}$" for x in (reference, answer))
    wanted, said = (parse(each, as_latex, parsing_timeout=seconds) for each in texts)
    return verify(wanted, said, timeout_seconds=seconds)


def _texts(text: str) -> list[str]:
    return [each.text for each in _words(text)]


def _words(text: str) -> list[Word]:
    text = unicodedata.normalize("NFKD", regex.sub("(?=[¼-¾⅐-⅞])", " ", text))
    text = regex.sub(r"(?<=\p{Latin})\p{Mn}+", "", text.replace("−", "-").replace("⁄", "/"))
    text = regex.sub(r"(?<=\d)(?:,|\{,\})(?=\d{3}\b)|(?<=\b\p{L})\.(?=\p{L}\b)", "", text)  # U.S
    text = regex.sub(r"n['’]t\b", " not", unicodedata.normalize("NFC", text)).replace("&", " and ")
    words, clause = [], 0
    for found in _TOKEN.finditer(text):
        if terms := found.captures("term"):
            bare = sum((Fraction(_SPELT.get(x.lower(), x)) for x in terms), Fraction())
            bare = -bare if found["sign"] else bare
            value = bare * math.prod(_SCALES[each.lower()] for each in found.captures("scale")[:3])
            words.append(
                Word(str(value), clause, (value, bare / 100 if found["percent"] else bare))
            )
        elif found["pause"]:
            clause += 1
        else:
            words.append(Word(found[0].casefold(), clause))
    return [each for each in words if each.text not in ("the", "an")] or words

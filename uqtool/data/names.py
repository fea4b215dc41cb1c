"""What columns, splits and system files are usually called, in plain form."""

import re
import unicodedata

import regex

TRUTH_NAMES = ("true label", "gold label", "ground truth", "y true")
CLASS_NAMES = (
    "label",
    "labels",
    "class",
    "classes",
    "fine label",
    "intent",
    "category",
    "sentiment",
)
_LABEL_STUDIO_PATH = "annotations.0.result.0.value.choices"
# In ranks: a name counts only if no column has one of an earlier rank. Those of the last are also
# usual for a table's features. `cats` is spaCy's and `accept` Prodigy's.
LABEL_RANKS = (
    ("label", "labels", "target", "fine label", *TRUTH_NAMES, _LABEL_STUDIO_PATH),
    ("class", "classes", "y"),
    ("intent", "category", "sentiment", "cats", "accept"),
)
LABEL_NAMES = tuple(name for rank in LABEL_RANKS for name in rank if "." not in name)
TEXT_NAMES = ("text", "sentence", "article", "document", "dialogue", "review", "content")
REFERENCE_NAMES = ("summary", "highlights", "target", "reference", "translation", "abstract")
WORD_NAMES = ("tokens", "words", "token", "word")
TEXT_PAIRS = (
    ("premise", "hypothesis"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("text a", "text b"),
    ("text", "text pair"),
    ("question", "sentence"),
    ("query", "passage"),
)
INPUT_NAMES = frozenset(TEXT_NAMES).union(*TEXT_PAIRS)
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "lost+found"}
_OTHER_NAMES = ("id", "path", "file", "filename", "file name", "image", "message", "comment")
# These are as often a cell as a name.
_AMBIGUOUS = {"y", "cats", "accept"}
_USUAL = INPUT_NAMES.union(LABEL_NAMES, REFERENCE_NAMES, WORD_NAMES, _OTHER_NAMES) - _AMBIGUOUS
PREDICTED = re.compile(r"(.*[ .])?(pred|predicted|predictions?|yhat|y hat)([ .].*)?")
# The marks of BIO, IOB1, BIOES, BILOU, BMES and BMEWO, before an entity's type or after it.
MARKED_TAG = regex.compile(
    r"(?i)(?P<mark>[BIESLUMW])[-_](?P<type>\S.*)|(?P<type>\w+)[-_](?P<mark>[BI])"
)
_GROUP = re.compile(
    r"(patient|subject|participant|person|customer|client|user|account|speaker|author|household"
    r"|session|conversation|thread|doc|document|study|video|recording|group)"
    r"[ -]?(id|no\.?|nr\.?|num|number|#|key|code|name)?"
    r"|((full|last|family) ?)?name|surname|e-?mail( address)?|phone( number)?|mrn|ssn"
)
_INVISIBLE = str.maketrans("", "", "\u200b\ufeff")


def split_name(name: str) -> str:
    return SPLIT_NAMES.get(name.strip().lower(), name.strip().lower())


def is_hidden(file_name: str) -> bool:
    return file_name.startswith((".", "~$")) or file_name.lower() in SYSTEM_FILES


def is_usual_name(cell: str) -> bool:
    return normalise_name(cell) in _USUAL


def is_entity_tag(cell: str) -> bool:
    return cell in ("O", "o") or bool(MARKED_TAG.fullmatch(cell))


def names_a_prediction(column: str) -> bool:
    return bool(PREDICTED.fullmatch(words_of(column)))


def names_an_amount(column: str) -> bool:
    amounts = (
        "count|cnt|price|amount|age|total|sales|cost|days|duration|quantity|qty|revenue|income"
    )
    return bool(re.fullmatch(rf"(.*\W)?({amounts})(\W.*)?|(n|num|number) .*", words_of(column)))


def names_a_group(column: str) -> bool:
    """Return whether equal cells would mean one person, thing or occasion."""
    return is_identifier(column) or bool(_GROUP.fullmatch(words_of(column)))


def names_a_serial_number(column: str) -> bool:
    return bool(
        re.fullmatch(r".*[ -](no\.?|nr\.?|num|number|#|code|key|ref)|serial|sku", words_of(column))
    )


def names_a_time(column: str) -> bool:
    return bool(
        re.fullmatch(r"(.* )?(date|datetime|timestamp)( .*)?|.* at|ts|epoch", words_of(column))
    )


def names_a_birth_date(column: str) -> bool:
    return bool(re.search("birth|born|dob", words_of(column)))


def names_a_period(column: str) -> bool:
    return bool(
        re.fullmatch(r"(.* )?(t|time|step|day|week|month|quarter|year|period)", words_of(column))
    )


def words_of(column: str) -> str:
    return normalise_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column))


def is_identifier(column: str) -> bool:
    words = normalise_name(re.sub(r"(?<=[a-z])(?=I[dD]\b)", " ", column))  # PassengerId
    unnamed = r"unnamed: \d+|\.{3}\d+"  # by pandas, and by R
    pattern = rf"(.*[ -])?(id|idx|uuid|hash)|index|row[ .]?(names?|id)?|#|{unnamed}"
    return bool(re.fullmatch(pattern, words))


def normalise_name(name: str) -> str:
    """Return the form in which names are compared: no letter case, and one space between words."""
    words = unicodedata.normalize("NFKC", name).casefold().translate(_INVISIBLE)
    return re.sub(r"[\s_]+", " ", words).strip()

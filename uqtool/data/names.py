"""What columns, splits and system files are usually called, in plain form."""

import re

from uqtool.data.table import normalise_name

CLASS_NAMES = ("label", "labels", "class", "fine label", "intent", "category", "sentiment")
LABEL_NAMES = (*CLASS_NAMES[:3], "target", *CLASS_NAMES[3:], "y")
TEXT_NAMES = ("text", "sentence", "article", "document", "dialogue", "review", "content")
REFERENCE_NAMES = ("summary", "highlights", "target", "reference", "translation", "abstract")
WORD_NAMES = ("tokens", "words")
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
# A lone y is as often an answer as a name.
_USUAL = INPUT_NAMES.union(LABEL_NAMES, REFERENCE_NAMES, _OTHER_NAMES) - {"y"}
_GROUP = re.compile(
    r"(patient|subject|participant|person|customer|client|user|account|speaker|author|household"
    r"|session|conversation|thread|doc|document|study|video|recording|group)"
    r"[ -]?(id|no\.?|nr\.?|num|number|#|key|code|name)?"
    r"|((full|last|family) ?)?name|surname|e-?mail( address)?|phone( number)?|mrn|ssn"
)


def split_name(name: str) -> str:
    return SPLIT_NAMES.get(name.strip().lower(), name.strip().lower())


def is_hidden(file_name: str) -> bool:
    return file_name.startswith((".", "~$")) or file_name.lower() in SYSTEM_FILES


def is_usual_name(cell: str) -> bool:
    return normalise_name(cell) in _USUAL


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


def words_of(column: str) -> str:
    return normalise_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column))


def is_identifier(column: str) -> bool:
    words = normalise_name(re.sub(r"(?<=[a-z])(?=I[dD]\b)", " ", column))  # PassengerId
    return bool(re.fullmatch(r"(.*[ -])?(id|idx|uuid)|index|row|#|unnamed: \d+", words))

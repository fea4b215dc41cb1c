"""Settling a tagger's columns and tags, and whether the model's own head predicts those."""

from collections.abc import Iterable, Sequence
from typing import Any

from uqtool.backbones.loading.locate import ModelFiles
from uqtool.backbones.spec import OwnHead
from uqtool.data.guessing import (
    INPUT_RANKS,
    first_named,
    guess_input_columns,
    only_one,
    usually_named,
)
from uqtool.data.labels import natural_order
from uqtool.data.lists import first_cells, holds_lists, read_cells
from uqtool.data.names import MARKED_TAG, WORD_NAMES, is_entity_tag, normalise_name
from uqtool.data.nested import opened
from uqtool.data.relations import with_documents
from uqtool.data.table import SAMPLE_ROWS, Table
from uqtool.decisions.policy import BY_CLASS
from uqtool.errors import InputError
from uqtool.heads.base import Linear
from uqtool.messages import listing, note, warn
from uqtool.tasks.columns import ColumnRoles, grouping_of, target_schema
from uqtool.tasks.tagging.head import OwnTags
from uqtool.tasks.tagging.reader import is_tagger
from uqtool.tasks.tagging.rows import SKIPPED, have_entities, split_tag, words_column
from uqtool.tasks.tagging.sentences import OUTSIDE
from uqtool.tasks.tagging.spans import span_of

# In ranks, as for labels. The path is Label Studio's.
TAG_RANKS = (
    ("ner tags", "ner"),
    ("tags", "tag", "entities", "ents", "spans", "word labels", "annotations.0.result"),
    ("labels", "label"),
    ("pos tags", "upos", "pos"),
)
TAG_NAMES = tuple(name for rank in TAG_RANKS for name in rank)
MOST_TAGS = 500
FEWEST_SENTENCES = 30  # of one word each, to show that the rows are words


def are_tagged(table: Table, model: ModelFiles | None, options: Any) -> bool:
    if model is None or model.modality != "text":
        return False
    return any(_holds_tags(table, each, model, options) for each in _tag_columns(table, options))


def _tag_columns(table: Table, options: Any) -> list[str]:
    if options.label_column:
        return [table.require(name, "--label-column") for name in options.label_column]
    words = first_named(table, options.input_column or WORD_NAMES)
    others = [c for c in table.columns if words and c != words and holds_lists(table, c)]
    some = table.take(range(min(len(table), SAMPLE_ROWS)))
    spans = [
        column
        for column in table.columns
        if column not in options.ignore_column
        and any(isinstance(item, dict) and span_of(item) for item in _items(some, column))
    ]
    return usually_named(table, TAG_RANKS, options.ignore_column) or others or spans


def _holds_tags(table: Table, column: str, model: ModelFiles, options: Any) -> bool:
    if not holds_lists(table, column):
        cells = [str(cell).split() for cell in first_cells(table, column)]
        return any(x[1:] for x in cells) and all(is_entity_tag(tag) for x in cells for tag in x)
    some = table.take(range(min(len(table), SAMPLE_ROWS)))
    items = _items(some, column)
    if any(map(span_of, items)) or (
        OUTSIDE in items and any(MARKED_TAG.fullmatch(str(x)) for x in items)
    ):
        return True
    words = first_named(table, options.input_column or WORD_NAMES)
    if words is None or not (holds_lists(table, words) or normalise_name(words) in WORD_NAMES):
        return False
    pairs = zip(read_cells(some, words), read_cells(some, column), strict=True)
    sizes = [(len(a.split() if isinstance(a, str) else a or ()), len(b or ())) for a, b in pairs]
    return is_tagger(model) or 2 * sum(a == b for a, b in sizes) > len(sizes)


def _items(table: Table, column: str) -> list[Any]:
    cells = map(opened, first_cells(table, column))
    return [item for cell in cells if isinstance(cell, list) for item in cell]


def _words_column(table: Table, tags: str, given: Sequence[str]) -> str:
    """Spans that reach past the longest list of words count the text's characters."""
    if given:
        return words_column(table, given, True)
    lists, texts = (usually_named(table, x, [tags]) for x in ([WORD_NAMES], INPUT_RANKS["text"]))
    if lists and texts and (ends := [x.end for x in map(span_of, _items(table, tags)) if x]):
        longest = max(len(opened(cell)) for cell in first_cells(table, lists[0]))
        has_offsets = isinstance(next(iter(_items(table, lists[0])), None), dict)
        lists = [] if has_offsets or max(ends) > longest else lists
    found = lists or texts or guess_input_columns(table, "text", [tags])
    return only_one(table, found, "the words", "--input-column")


def find_tag_roles(name: str, table: Table, model: ModelFiles | None, options: Any) -> ColumnRoles:
    if model is None or model.modality != "text":
        raise InputError("--task tokens needs a MODEL that reads text.")
    if options.coverage_by == BY_CLASS:
        raise InputError("A tagger's sets cover whole sentences. Name a column for --coverage-by.")
    if len(options.label_column) > 1:
        raise InputError("--task tokens takes one --label-column, of tags or of spans.")
    if not (found := _tag_columns(table, options)):
        raise InputError(
            f"{table.name} has no tags. Name them, among "
            f"{listing(map(repr, [*table.columns, *table.paths]), 40)}, with --label-column."
        )
    likely = [column for column in found if _holds_tags(table, column, model, options)]
    entities = [c for c in likely if OUTSIDE in _items(table, c) and c.isdigit()]
    tags = only_one(table, entities or likely or found, "the tags", "--label-column")
    words = _words_column(table, tags, options.input_column)
    sizes = {len(str(cell).split()) for cell in first_cells(table, tags)}
    if len(table) >= FEWEST_SENTENCES and sizes == {1} and not holds_lists(table, tags):
        raise InputError(
            f"{table.name} has one word on each row. Call their column words, and add a column "
            "sentence_id; or give each row a whole sentence."
        )
    note(f"Words: {words} (--input-column). Tags: {tags} (--label-column).")
    grouping = with_documents(grouping_of(table, options, [words, tags]), table)
    if not (grouping.split_by or grouping.is_named):
        note("No column names a sentence's document, so each counts on its own (--split-by).")
    return ColumnRoles(name, "words", [words], target_schema([tags], options), grouping)


def choose_tags(found: set[str], own: OwnHead | None) -> tuple[list[str], Linear | None]:
    """Return the tags in order, and the model's own head if it predicts them."""
    found = found - {SKIPPED}
    if not 1 < len(found) <= MOST_TAGS:
        raise InputError(
            f"There are {len(found)} different tags ({listing(sorted(found), 4)}), and there must "
            f"be 2 to {MOST_TAGS}. Check --label-column."
        )
    if all(each.isdigit() for each in found):
        if own is not None and have_entities(own.labels):
            raise InputError(
                "The tags are bare numbers, and data sets number theirs otherwise than models do. "
                "Name each, as in --label-map 0=O --label-map 1=B-PER. The model's own order is "
                f"{listing(own.labels, 40)}."
            )
        warn("The tags are bare numbers, so they make no entities. Name them with --label-map.")
    tags = _bio_tags(found) if have_entities(found) else _spelt_once(found)
    if own is None:
        return tags, None
    theirs, layer = own.labels, Linear(weight=own.weight, bias=own.bias)
    if have_entities(found) and have_entities(theirs):
        # Beside marked tags, a bare one such as [PAD] or X is no type.
        is_marked = any(map(MARKED_TAG.fullmatch, theirs))
        marks = [split_tag(x if is_entity_tag(x) or not is_marked else OUTSIDE) for x in theirs]
        spelt = [f"{mark}-{kind}" if kind else mark for mark, kind in marks]
        theirs = spelt if sorted(spelt) == sorted(_bio_tags(spelt)) else _bio_tags(spelt)
        layer = OwnTags.of(layer, marks, theirs)
    keys = set(map(normalise_name, theirs))
    if len(keys) == len(theirs) and keys >= set(map(normalise_name, tags)):
        return theirs, layer
    note(
        f"The model's tags ({listing(own.labels, 5)}) are not these ({listing(tags, 5)}), so its "
        "head is not used. --label-map renames a type."
    )
    return tags, None


def _bio_tags(tags: Iterable[str]) -> list[str]:
    kinds = _spelt_once({kind for _, kind in map(split_tag, tags) if kind})
    return [OUTSIDE, *(f"{mark}-{kind}" for kind in kinds for mark in "BI")]


def _spelt_once(names: Sequence[str] | set[str]) -> list[str]:
    spellings = {normalise_name(name): name for name in sorted(names, reverse=True)}
    return sorted(spellings.values(), key=natural_order)

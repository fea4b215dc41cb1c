"""Settling a tagger's columns and tags, and whether the model's own head predicts those."""

from collections.abc import Sequence
from typing import Any

from uqtool.backbones.loading.locate import ModelFiles
from uqtool.backbones.spec import OwnHead
from uqtool.data.guessing import first_named
from uqtool.data.labels import natural_order, parse_label_map
from uqtool.data.lists import first_cells, holds_lists, read_cells
from uqtool.data.names import WORD_NAMES
from uqtool.data.other_tasks import TAG
from uqtool.data.relations import named_grouping, with_documents, with_guessed_groups
from uqtool.data.schema import TargetSchema
from uqtool.data.table import Table, normalise_name
from uqtool.decisions.policy import BY_CLASS
from uqtool.errors import InputError
from uqtool.messages import listing, note, warn
from uqtool.tasks.columns import ColumnRoles
from uqtool.tasks.tagging.reader import is_tagger
from uqtool.tasks.tagging.rows import OUTSIDE, SKIPPED, have_entities, split_tag, words_column

NAME = "tokens"
TAG_NAMES = (
    *("ner tags", "ner", "tags", "labels", "entities", "spans", "word labels", "label"),
    *("pos tags", "upos"),
)
MOST_TAGS = 500
SAMPLE_ROWS = 200


def are_tagged(table: Table, model: ModelFiles | None, options: Any) -> bool:
    column = first_named(table, options.label_column or TAG_NAMES)
    if model is None or model.modality != "text" or column is None:
        return False
    if not holds_lists(table, column):
        cells = [str(cell).split() for cell in first_cells(table, column)]
        return any(each[1:] for each in cells) and all(
            TAG.fullmatch(x) for each in cells for x in each
        )
    some = table.take(range(min(len(table), SAMPLE_ROWS)))
    items = [item for cell in read_cells(some, column) if isinstance(cell, list) for item in cell]
    if any(isinstance(each, dict | list) or TAG.fullmatch(str(each)) for each in items):
        return True
    words = first_named(table, options.input_column or WORD_NAMES)
    if words is None or not (holds_lists(table, words) or normalise_name(words) in WORD_NAMES):
        return False
    pairs = zip(read_cells(some, words), read_cells(some, column), strict=True)
    sizes = [(len(a.split() if isinstance(a, str) else a or ()), len(b or ())) for a, b in pairs]
    return is_tagger(model) or 2 * sum(a == b for a, b in sizes) > len(sizes)


def find_tag_roles(table: Table, model: ModelFiles | None, options: Any) -> ColumnRoles:
    if model is None or model.modality != "text":
        raise InputError("--task tokens needs a MODEL that reads text.")
    if options.coverage_by == BY_CLASS:
        raise InputError("A tagger's sets cover whole sentences. Name a column for --coverage-by.")
    if len(options.label_column) > 1:
        raise InputError("--task tokens takes one --label-column, of tags or of spans.")
    named = [table.require(name, "--label-column") for name in options.label_column]
    if (tags := next(iter(named), None) or first_named(table, TAG_NAMES)) is None:
        raise InputError(
            f"{table.name} has no tags. Name them, among {listing(map(repr, table.columns), 20)}, "
            "with --label-column."
        )
    words = first_named(table, () if options.input_column else (*WORD_NAMES, "text", "sentence"))
    words = words or words_column(table, options.input_column, bool(options.input_column))
    note(f"Words: {words} (--input-column). Tags: {tags} (--label-column).")
    grouping = named_grouping(table, options.split_by, options.time_column)
    grouping = with_documents(with_guessed_groups(grouping, table, [words, tags], None), table)
    if not (grouping.split_by or grouping.is_named):
        note("No column names a sentence's document, so each counts on its own (--split-by).")
    targets = TargetSchema(columns=[tags], label_map=parse_label_map(options.label_map))
    return ColumnRoles(NAME, "words", [words], targets, grouping)


def choose_tags(found: set[str], own: OwnHead | None) -> tuple[list[str], bool]:
    """Return the tags in order, and whether they are the model's own."""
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
    if not have_entities(found):
        tags = _spelt_once(found)
    else:
        kinds = _spelt_once({kind for _, kind in map(split_tag, found) if kind})
        tags = [OUTSIDE, *(f"{prefix}-{kind}" for kind in kinds for prefix in "BI")]
    if own is None:
        return tags, False
    theirs = [_in_bio(each) for each in own.labels] if have_entities(found) else own.labels
    keys = set(map(normalise_name, theirs))
    is_bio = not have_entities(found) or all(
        x == "o" or ({f"b{x[1:]}", f"i{x[1:]}"} <= keys and x[0] in "bi") for x in keys
    )
    if is_bio and len(keys) == len(theirs) and keys >= set(map(normalise_name, tags)):
        return theirs, True
    note(
        f"The model's tags ({listing(own.labels, 5)}) are not these ({listing(tags, 5)}), so its "
        "head is not used. --label-map renames a type."
    )
    return tags, False


def _in_bio(tag: str) -> str:
    prefix, kind = split_tag(tag)
    return f"{prefix}-{kind}" if kind else prefix


def _spelt_once(names: Sequence[str] | set[str]) -> list[str]:
    return sorted(
        {normalise_name(name): name for name in sorted(names, reverse=True)}.values(),
        key=natural_order,
    )

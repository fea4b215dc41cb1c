"""Settling what a model is asked, and how its answers are judged."""

import re
from datetime import date
from typing import Any

from uqtool.backbones.generator import generator_class, is_causal
from uqtool.backbones.loading.locate import ModelFiles
from uqtool.backbones.preprocessing import CLOCK
from uqtool.data.guessing import (
    first_named,
    guess_input_columns,
    media_kind,
    only_one,
    usually_named,
)
from uqtool.data.labels import cell_text, label_key
from uqtool.data.lists import first_cells, holds_nested
from uqtool.data.misleading import refuse_stacked_runs
from uqtool.data.names import LABEL_NAMES, normalise_name
from uqtool.data.other_tasks import choice_columns
from uqtool.data.schema import TargetSchema
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.messages import listing, note
from uqtool.options.parse import refuse_given
from uqtool.options.values import Grade
from uqtool.tasks.answers.grading import final_reference
from uqtool.tasks.answers.logprobs import logged_prompting, read_steps, spelt
from uqtool.tasks.answers.prompts import template_of
from uqtool.tasks.answers.rows import CHOICES, GRADES, Prompting, fields_of
from uqtool.tasks.answers.spans import extracts
from uqtool.tasks.columns import ColumnRoles, grouping_of, target_schema

NEW_TOKENS, CHAT_TOKENS = 32, 128  # a chat model answers in whole sentences
MESSAGE_NAMES = ("messages", "conversation", "conversations")
QUESTION_NAMES = ("question", "query", "problem")
PROMPT_NAMES = ("prompt", "inputs", "input", "instruction")
CONTEXT_NAMES = ("context", "passage")
# In ranks: beside a `reference`, a column called `answer` is a model's.
REFERENCE_RANKS = (
    ("references", "reference", "gold", "ground truth", "expected", "correct answer"),
    ("answerkey", "answer key"),
    ("answers", "answer", "targets", "target"),
)
REFERENCE_NAMES = tuple(name for rank in REFERENCE_RANKS for name in rank)
ANSWER_ALONE = "Give the answer alone, in a few words.\n\n"
GRADE_NAMES = ("correct", "is correct", "grade", "exact match")
REPLY_NAMES = (
    "reply",
    "response",
    "model answer",
    "generated",
    "prediction",
    "completion",
    "output",
)
MOST_CLASSES = 20
LONGEST_REFERENCE = 20  # words


def are_questions(table: Table, model: ModelFiles | None, options: Any) -> bool:
    """Few distinct references are classes, which a classifier serves better."""
    if any(getattr(options, name, None) for name in ("prompt", "answer_column", "grade")):
        return True
    if options.logprobs_column or (
        extracts(model) and first_named(table, options.label_column or REFERENCE_NAMES)
    ):
        return True
    if model is None or generator_class(model) is None:
        return False
    if not (options.fits_head or is_causal(model)):  # its references are scored by their overlap
        return False
    if not (
        options.input_column or first_named(table, (*MESSAGE_NAMES, *QUESTION_NAMES, *PROMPT_NAMES))
    ):
        return False
    if choice_columns(table, options.label_column) and not options.input_column:
        return True
    if first_named(table, REPLY_NAMES) and first_named(table, GRADE_NAMES):
        return not options.label_column and not options.input_column and _has_messages(table)
    if (column := first_named(table, options.label_column or REFERENCE_NAMES)) is None:
        return False
    if normalise_name(column) not in REFERENCE_NAMES or (
        first_named(table, ("label",)) and not options.label_column
    ):
        return False
    if holds_nested(table, column):
        return True
    distinct = {cell_text(each) for each in table.column(column).unique().to_pylist()}
    is_number = all(re.fullmatch(r"[-+\d.,eE]*", each or "") for each in distinct)
    return len(distinct) > max(MOST_CLASSES, len(table) / 5) and not (
        is_number and normalise_name(column) in LABEL_NAMES
    )


def find_answer_roles(
    name: str, table: Table, model: ModelFiles | None, options: Any
) -> ColumnRoles:
    logged = options.logprobs_column and table.require(options.logprobs_column, "--logprobs-column")
    if logged and model is not None:
        raise InputError("--logprobs-column takes the place of a model. Leave the model out.")
    if logged or extracts(model):
        idle = ["prompt", "max_new_tokens", "input_column" if logged else "answer_column"]
        refuse_given(options, idle, "is for a MODEL that writes its answers")
    elif model is None or generator_class(model) is None:
        raise InputError(
            "--task answer needs a MODEL that writes or extracts answers, or --logprobs-column."
        )
    if len(options.label_column) > 1:
        raise InputError(
            "--task answer takes one --label-column. List the references in its cells."
        )
    given = [table.require(each, "--input-column") for each in options.input_column]
    named = [table.require(each, "--label-column") for each in options.label_column]
    answer = options.answer_column and table.require(options.answer_column, "--answer-column")
    taken = [*named, *given, *options.ignore_column, *filter(None, [answer, logged])]
    if model and "vision_config" in (model.base or model).json("config.json"):
        for column in table.columns:
            if column not in taken and media_kind(table, column) == "image":
                raise InputError(
                    f"Answers are written from text alone, so the model would not see the images "
                    f"in {column!r}. If it need not, pass --ignore-column {column}."
                )
    lacks_tokens = logged and not answer and not all(map(spelt, read_steps(table, logged)))
    if lacks_tokens:
        answer = first_named(table, REPLY_NAMES, taken)
    if is_given := bool(answer or logged):
        refuse_stacked_runs(table, [options.group_column, *options.ignore_column])
    writes = not (is_given or extracts(model))
    choices = choice_columns(table, taken) if writes else []
    ranks = (GRADE_NAMES if is_given and not options.grade else (), *REFERENCE_RANKS, ("label",))
    if not (candidates := named or usually_named(table, ranks, taken)):
        raise InputError(
            f"{table.name} has no references or grades. Name them, among "
            f"{listing(map(repr, [*table.columns, *table.paths]), 40)}, with --label-column."
        )
    target = only_one(table, candidates, "the references", "--label-column")
    targets = _targets(table, target, answer or logged, choices, options)
    if lacks_tokens and not answer and targets.grade != "given":
        raise InputError(f"{logged!r} names no tokens. Name the answers with --answer-column.")
    if writes and (reply := first_named(table, REPLY_NAMES, [*taken, target])):
        note(f"The model answers for itself. To judge those in {reply!r}, pass --answer-column.")
    if model is None:
        prompting = logged_prompting(table, logged, answer)
    elif extracts(model):
        prompting = _extracting(table, given, taken)
        targets = targets.model_copy(update={"settings": {"may_be_empty": True}})
    else:
        prompting = _prompting(table, model, given, [*taken, target, *choices], choices, options)
        prompting = prompting.model_copy(update={"answer": answer})
    if target in map(table.find, prompting.columns):
        raise InputError(f"{target!r} holds the truth, so it cannot be in the prompt too.")

    grouping = grouping_of(table, options, [*prompting.columns, target])
    context = prompting.context
    if context and not grouping.is_named and 10 <= len(table.column(context).unique()) < len(table):
        note(f"Rows that share their {context} stay together (--split-by).")
        grouping = grouping.model_copy(update={"split_by": [*grouping.split_by, context]})
    return ColumnRoles(
        name, "question", prompting.columns, targets, grouping, prompting=prompting.model_dump()
    )


def _extracting(table: Table, given: list[str], taken: list[str]) -> Prompting:
    found: Any = given or [first_named(table, x, taken) for x in (CONTEXT_NAMES, QUESTION_NAMES)]
    if len(found) != 2 or None in found:
        raise InputError("Name the context and then the question, with --input-column for each.")
    note(f"Answers are spans of {found[0]}, for the questions in {found[1]} (--input-column).")
    template = f"{{{found[0]}}}{{{found[1]}}}"
    return Prompting(template=template, context=found[0], extracts=True, max_new_tokens=0)


def _has_messages(table: Table) -> bool:
    return any(holds_nested(table, c) for name in MESSAGE_NAMES if (c := table.find(name)))


def _targets(
    table: Table, column: str, answer: str | None, choices: list[str], options: Any
) -> TargetSchema:
    cells = {label_key(cell_text(each) or "") for each in first_cells(table, column)}
    said = [str(each) for each in first_cells(table, answer)] if answer else []
    # Yes and no are references if that is how the model answers.
    is_yes_or_no = 10 * sum(bool(re.search(r"(?i)\b(yes|no)\b", each)) for each in said) > len(said)
    are_grades = normalise_name(column) in GRADE_NAMES or (
        answer
        and cells <= GRADES.keys() - ({"yes", "no"} if is_yes_or_no else set())
        and normalise_name(column) not in REFERENCE_NAMES
    )
    if choices:
        if options.grade:
            raise InputError("--grade does not apply to multiple choice. Leave it out.")
        note(f"Choices: {listing(choices)}, keyed by {column} (--label-column).")
        return TargetSchema(columns=[column], choices=choices)
    if (are_grades or options.label_map) and not options.grade:
        if not answer:
            raise InputError(f"{column!r} grades answers. Name their column with --answer-column.")
        note(f"{column!r} says whether each {answer!r} is right (--label-column).")
        return target_schema([column], options).model_copy(update={"grade": "given"})
    grade: Grade = options.grade or "contains"
    texts = [each for each in first_cells(table, column) if isinstance(each, str)]
    is_long = [len(final_reference(each).split()) > LONGEST_REFERENCE for each in texts]
    if not options.grade and 2 * sum(is_long) > len(is_long) and not holds_nested(table, column):
        raise InputError(
            f"{column!r} holds long texts with no marked final answer, which no reply would "
            "contain. Name short references, or true and false grades, with --label-column; or "
            "pass --grade f1 to grade by shared words."
        )
    note(f"References: {column} (--label-column), graded by the rule {grade} (--grade).")
    return TargetSchema(columns=[column], grade=grade)


def _prompting(
    table: Table,
    model: ModelFiles,
    given: list[str],
    taken: list[str],
    choices: list[str],
    options: Any,
) -> Prompting:
    chat = options.prompt is None and bool(template_of(model))
    shared: dict[str, Any] = {
        "chat": chat,
        "date": date.today().isoformat() if chat and CLOCK in template_of(model) else None,
        "whole_turn": chat,
        "choices": choices,
        "max_new_tokens": options.max_new_tokens or _new_tokens(model, chat, options.max_length),
    }
    if options.prompt is not None:
        if given:
            raise InputError("--prompt names the input columns. Leave --input-column out.")
        template = options.prompt.replace("\\n", "\n")
        fields = [each for each in fields_of(template) if each != CHOICES or not choices]
        for name in fields:
            table.require(name, "{NAME} in --prompt")
        if not fields or (choices and CHOICES not in fields_of(template)):
            wanted = "{choices}, and a column" if choices else "a column"
            raise InputError(f"--prompt must name {wanted} in braces, such as {{question}}.")
        context = next((each for each in fields if normalise_name(each) in CONTEXT_NAMES), None)
        return Prompting(template=template, context=context, **shared)

    if len(given) > 2:
        raise InputError("Give --input-column for a context and a question, or else use --prompt.")
    ranks = (MESSAGE_NAMES, QUESTION_NAMES, *([name] for name in PROMPT_NAMES))
    if not given and (named := usually_named(table, ranks, taken)):
        question = only_one(table, named, "the questions", "--input-column")
        beside = [question.rpartition(".")[0] + f".{name}" for name in CONTEXT_NAMES]
        context = first_named(table, (*CONTEXT_NAMES, *beside), taken)
    else:
        *contexts, question = given or guess_input_columns(table, "text", taken)
        context = next(iter(contexts), None)
    if holds_nested(table, question):
        if choices:
            raise InputError(
                "Write the choices into the messages, and give the right letter as reference."
            )
        return Prompting(messages=question, **shared)
    name = normalise_name(question.rpartition(".")[2])
    is_bare = name not in PROMPT_NAMES or bool(choices)  # the user has not worded it for a model
    is_framed = is_bare and not chat
    task = first_named(table, ["instruction"], taken) if name == "input" else None
    parts = [
        (ANSWER_ALONE, is_bare and chat and not (choices or options.answer_column)),
        (f"{{{task}}}\n\n", task),
        (f"{{{context}}}\n\n", context),
        ("Question: ", is_framed),
        (f"{{{question}}}", True),
        ("\n{choices}", choices),
        ("\nAnswer:", is_framed),
    ]
    template = "".join(part for part, is_used in parts if is_used)
    note(f"Prompt: {template!r}{', in the chat template' if chat else ''} (--prompt).")
    return Prompting(template=template, context=context, **shared)


def _new_tokens(model: ModelFiles, chat: bool, max_length: int | None) -> int:
    """A chat model's answer gets at most an eighth of its length, to leave room for the prompt."""
    limit = max_length or (model.base or model).json("config.json").get("max_position_embeddings")
    most = min(CHAT_TOKENS, limit // 8 if limit else CHAT_TOKENS)
    return max(NEW_TOKENS, most) if chat else NEW_TOKENS

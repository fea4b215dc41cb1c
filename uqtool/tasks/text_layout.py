"""Settling what a model that writes text is to do: the task, the columns and its settings."""

import re
from typing import Any

from pydantic import BaseModel

from uqtool.backbones.generator import is_causal
from uqtool.backbones.loading.locate import Located
from uqtool.data.columns import first_named, guess_input_columns, possible_references
from uqtool.data.other_tasks import refuse_choices
from uqtool.data.relations import named_grouping, with_guessed_groups
from uqtool.data.schema import TargetSchema
from uqtool.data.table import Table, plain
from uqtool.errors import InputError
from uqtool.messages import listing, note, warn
from uqtool.options.groups import GenerationOptions
from uqtool.tasks.base import Layout
from uqtool.tasks.generation import reference_column, refuse_references

LANGUAGE = re.compile(r"(?!id$)[a-z]{2}")
ANSWER_NAMES = ("answer", "answers", "target", "targets", "completion", "response", "output")
TRANSLATORS = ("marian", "m2m_100", "mbart", "fsmt")


class Generation(BaseModel, extra="forbid", frozen=True):
    prefix: str = ""
    settings: dict[str, Any] = {}  # keywords of transformers' `generate`


def find_text_layout(
    table: Table, located: Located, task: str | None, options: Any
) -> tuple[Layout, Generation]:
    if task is not None and is_causal(located) != (task == "language-modelling"):
        suitable = "language-modelling" if is_causal(located) else "summarisation or translation"
        raise InputError(f"This model cannot do --task {task}. It can do {suitable}.")
    if len(options.input_column) > 1 or len(options.label_column) > 1:
        raise InputError("This model reads one --input-column, against one --label-column.")
    references = [table.require(name, "--label-column") for name in options.label_column]
    inputs = [table.require(name, "--input-column") for name in options.input_column]
    grouping = named_grouping(table, options.split_by, getattr(options, "time_column", None))
    languages = [column for column in table.columns if LANGUAGE.fullmatch(plain(column))]
    if not inputs and len(languages) == 2:
        free = [column for column in languages if column not in references]
        inputs = sorted(free, key=lambda column: plain(column) != "en")[:1]
        note(f"{table.name}: input from {inputs[0]} (--input-column).")
    if not inputs:
        refuse_choices(table, references)
    inputs = inputs or guess_input_columns(table, "text", [*references, *grouping.columns])[:1]

    config = (located.base or located).json("config.json")
    if is_causal(located):
        refuse_references(references or options.labels)
        task = "language-modelling"
        if answers := first_named(table, ANSWER_NAMES, inputs):
            warn(f"A language model is scored on {inputs[0]!r} alone, so {answers!r} is not read.")
    else:
        if not references:
            taken = [*inputs, *grouping.columns]
            found = possible_references(table, taken) or [reference_column(table, taken)]
            references, rivals = found[:1], f", not {listing(found[1:])}" * (len(found) > 1)
            (warn if rivals else note)(f"Reference column: {found[0]}{rivals} (--label-column).")
        translates = {*inputs, *references} <= {*languages} or config.get(
            "model_type"
        ) in TRANSLATORS
        task = task or ("translation" if translates else "summarisation")
    note(f"Task: {task} (--task).")
    own = _own_settings(config, task, plain(inputs[0]), plain("".join(references)), options.prefix)
    generation = overridden(own, options, located)
    if generation.prefix:
        note(f"Each text is prefixed with {generation.prefix!r} (--prefix).")
    grouping = with_guessed_groups(grouping, table, [*inputs, *references], None)
    return Layout(task, "text", inputs, TargetSchema(columns=references), grouping), generation


def overridden(generation: Generation, options: GenerationOptions, located: Located) -> Generation:
    names = ("num_beams", "max_new_tokens", "min_new_tokens")
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    settings = generation.settings | given
    if given.get("min_new_tokens", 0) > settings.get("max_new_tokens", float("inf")):
        raise InputError("--min-new-tokens is above --max-new-tokens. Lower it.")
    source = located.base or located
    own = source.json("generation_config.json") | settings
    if "min_new_tokens" in given or own.get("min_length", 0) > given.get(
        "max_new_tokens", float("inf")
    ):
        settings["min_length"] = 0  # the model's own minimum would overrule the options
    room = source.json("config.json").get("max_position_embeddings")
    if room and given.get("max_new_tokens", 0) >= room:
        raise InputError(f"--max-new-tokens must be below this model's {room} positions.")
    prefix = generation.prefix if options.prefix is None else options.prefix
    return Generation(prefix=prefix, settings=settings)


def _own_settings(
    config: dict[str, Any], task: str, source: str, target: str, prefix: str | None
) -> Generation:
    by_task = config.get("task_specific_params") or {}
    key = {
        "summarisation": "summarization",
        "translation": f"translation_{source}_to_{target}",
    }.get(task)
    if task == "translation" and key not in by_task:
        offered = {
            name: each.get("prefix") for name, each in by_task.items() if "translation" in name
        }
        if offered and prefix is None:
            raise InputError(
                f"The model needs to be told which way to translate. Pass one of its prefixes as "
                f"--prefix: {listing(map(repr, offered.values()))}."
            )
        key = next((name for name, own in offered.items() if own == prefix), None)
    settings = dict(by_task.get(key) or {})
    return Generation(prefix=settings.pop("prefix", ""), settings=settings)

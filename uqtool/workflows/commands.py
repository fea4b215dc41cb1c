"""Checking a command's options, and running it."""

import importlib
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from uqtool import cache
from uqtool.errors import InputError
from uqtool.messages import recording
from uqtool.options.commands import FitHeadOptions, NvibOptions
from uqtool.options.declare import flag
from uqtool.options.groups import ReportOptions
from uqtool.options.heads import check_settings
from uqtool.options.parse import parse_options, warn_if_given
from uqtool.options.values import HEAD_PROBLEMS, TARGETS, Problem
from uqtool.retries import explaining_full_memory
from uqtool.workflows.paths import check_paths

CLOCK_SLACK = 1.0  # seconds: files' times are coarser than the clock


def parse(command: str, given: Mapping[str, Any]) -> Any:
    """Return the command's options, having refused all that can be without reading a file."""
    options = parse_options(command, given)
    if len(given_targets := [flag(name) for name in TARGETS if getattr(options, name, None)]) > 1:
        raise InputError(
            f"{' and '.join(given_targets[:2])} would each undo the other's promise. Give one."
        )
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device := getattr(options, "device", "cpu")):
        raise InputError(f"--device {device} is not available. Use cpu, cuda, cuda:N or auto.")
    if isinstance(options, ReportOptions) and options.examples and options.no_examples:
        raise InputError("--examples and --no-examples contradict each other. Give one.")
    if isinstance(options, FitHeadOptions):
        if options.folds and options.test_data is not None:
            raise InputError("--folds reports on the rows of --data. Give --test-data as --shift.")
        check_settings(options.head, _problem(options.task) if options.task else None, options)
    return options


def _warn_of_idle_options(options: Any) -> None:
    if isinstance(options, ReportOptions) and not (options.corrupt or options.fgsm):
        warn_if_given(options, ["stress_rows"], "without --corrupt or --fgsm")
    if isinstance(options, NvibOptions) and options.way == "given":
        warn_if_given(options, ["search", "trials", "metric"], "when the taus are given")


def _problem(task: str) -> Problem | None:
    if task not in HEAD_PROBLEMS:
        raise InputError(f"There is no --task {task}. Use one of: {', '.join(HEAD_PROBLEMS)}.")
    return HEAD_PROBLEMS[task]


def run(command: str, options: Any, **objects: Any) -> Any:
    check_paths(options)
    name = command.replace("-", "_")
    workflow = getattr(importlib.import_module(f"uqtool.workflows.{name}"), name)
    with recording(getattr(options, "quiet", False)), explaining_full_memory():
        _warn_of_idle_options(options)
        cache.largest_size()  # refuses a mistyped bound before any slow work
        started = time.time() - CLOCK_SLACK
        try:
            return workflow(options, **objects)
        finally:
            with suppress(OSError):  # the cache may be read-only
                cache.trim(started)

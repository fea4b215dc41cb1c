"""Checking a command's options, and running it."""

import importlib
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, get_args

from uqtool.commands.paths import check_paths
from uqtool.errors import InputError
from uqtool.memory import explaining_full_memory
from uqtool.messages import recording
from uqtool.options.commands import FitHeadOptions, NvibOptions
from uqtool.options.groups import ReportOptions
from uqtool.options.heads import check_settings
from uqtool.options.parse import parse_options, refuse_given
from uqtool.options.tasks import TASKS, head_tasks
from uqtool.options.values import TARGETS, Problem, flag
from uqtool.storage import cache_folder

CLOCK_SLACK = 1.0  # seconds: files' times are coarser than the clock


def parse(command: str, given: Mapping[str, Any]) -> Any:
    """Return the command's options, having refused all that can be without reading a file."""
    options = parse_options(command, given)
    if len(given_targets := [flag(name) for name in TARGETS if getattr(options, name, None)]) > 1:
        raise InputError(
            f"{' and '.join(given_targets[:2])} would each undo the other's promise. Give one."
        )
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", options.device):
        raise InputError(
            f"--device {options.device} is not available. Use cpu, cuda, cuda:N or auto."
        )
    if isinstance(options, ReportOptions) and options.examples and options.no_examples:
        raise InputError("--examples and --no-examples contradict each other. Give one.")
    if isinstance(options, FitHeadOptions):
        if options.folds and options.test_data is not None:
            raise InputError("--folds reports on the rows of --data. Give --test-data as --shift.")
        problem: Any = options.task if options.task in get_args(Problem) else None
        check_settings(options.head, problem, options)
    if options.task not in (None, *(known := head_tasks() if options.fits_head else TASKS)):
        raise InputError(f"There is no --task {options.task}. Use one of: {', '.join(known)}.")
    if isinstance(options, ReportOptions) and not (options.corrupt or options.fgsm):
        refuse_given(options, ["stress_rows"], "has no effect without --corrupt or --fgsm")
    if isinstance(options, NvibOptions) and options.fit_method == "given":
        refuse_given(options, ["search", "trials", "metric"], "has no effect with given taus")
    return options


def run(command: str, options: Any, **objects: Any) -> Any:
    check_paths(options)
    name = command.replace("-", "_")
    workflow = getattr(importlib.import_module(f"uqtool.commands.{name}"), name)
    with recording(options.quiet), explaining_full_memory():
        cache_folder.largest_size()  # refuses a mistyped bound before any slow work
        started = time.time() - CLOCK_SLACK
        try:
            return workflow(options, **objects)
        finally:
            with suppress(OSError):  # the cache may be read-only
                cache_folder.trim(started)

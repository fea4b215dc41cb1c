"""The `uqtool` command. Its options are those of `options.commands`."""

import atexit
import errno
import gc
import inspect
import io
import os
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import MISSING, Field
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Optional, get_origin

import typer

from uqtool import __version__, distributed
from uqtool.cli.help import help_of, options_in_order
from uqtool.errors import FitError, InputError, UndecidedError, UnreadableRowsError
from uqtool.options.commands import COMMANDS
from uqtool.options.values import DATA_OPTIONS, Several, flag

FAILED, BAD_INPUT, GATE_NOT_PASSED = 1, 2, 3
HELP = {"-h", "--help", "--help-all"}
COLLECTED_AFTER = 200_000  # new objects; at the usual 700, importing torch spends a fifth on it


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"uqtool {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Honest uncertainty for a model that is already trained.

    Exit codes: 0 done, 1 unexpected failure, 2 bad usage or input, 3 a gate did not pass.
    """


def _repeats(option: Field[Any]) -> bool:
    return get_origin(option.type) is list or option.name in DATA_OPTIONS


def _parameter(option: Field[Any]) -> inspect.Parameter:
    about, kind = option.metadata, option.type
    kind = list[str] if _repeats(option) else str if kind is Any else kind
    default = None if option.default_factory is not MISSING else option.default
    declared = typer.Argument() if about.get("argument") else typer.Option(flag(option.name))
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if default is MISSING else default,
        annotation=Annotated[Optional[kind] if default is None else kind, declared],  # noqa: UP045
    )


def _command(name: str, with_options: bool) -> Callable[..., None]:
    def command(**given: Any) -> None:
        from uqtool.commands.run import parse

        for key in (key for key in DATA_OPTIONS if key in given):
            places = given[key] or [None]
            given[key] = Several(places) if len(places) > 1 else places[0]
        _run_steps([(name, parse(name, given))])

    options = options_in_order(name) if with_options else []
    command.__signature__ = inspect.Signature(list(map(_parameter, options)))  # type: ignore[attr-defined]
    command.__doc__ = COMMANDS[name].__doc__
    return command


@cache
def _program(named: str | None) -> Callable[..., None]:
    """Declaring options takes most of the start-up, so only the named command's are declared."""
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in COMMANDS:
        app.command(name)(_command(name, with_options=name == named))
    app.command("run")(run_recipe)
    return typer.main.get_command(app)


def run_recipe(recipe: Annotated[Path, typer.Argument(help="A YAML file of steps.")]) -> None:
    """Run a recipe: steps whose keys are the commands' own options.

    Example: uqtool run recipes/digits.yaml
    """
    from uqtool.commands.recipes import read_recipe

    _run_steps(read_recipe(recipe))


def _run_steps(steps: list[tuple[str, Any]]) -> None:
    from uqtool.commands.run import run

    for name, options in steps:
        with redirect_stdout(sys.stderr):  # whatever a library prints is no result
            result = run(name, options)
        if distributed.is_first():
            from uqtool.cli.display import show  # only now, as a task's wording needs torch

            try:
                show(name, options, result)
                sys.stdout.flush()
            except BrokenPipeError:  # the reader has left, and the exit code must still be true
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not result.get("passed", True):
            raise typer.Exit(GATE_NOT_PASSED)


def _one_flag_each(arguments: list[str]) -> list[str]:
    """Read `--fgsm 1 2` as `--fgsm 1 --fgsm 2`."""
    spelt: list[str] = []
    for argument in arguments:
        continues = spelt[-2:-1] == ["--fgsm"] and re.fullmatch(r"[\d./]*\d", argument)
        spelt += ["--fgsm", argument] if continues else [argument]
    return spelt


def _make_streams_safe() -> None:
    """Neither a closed stream nor a narrow encoding may end a run whose work is done."""
    for name in ("stdin", "stdout", "stderr"):  # in order, so that each takes its own descriptor
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open("r+"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    gc.set_threshold(COLLECTED_AFTER)
    atexit.register(gc.freeze)  # or leaving would walk through all of them again
    _make_streams_safe()
    if arguments and arguments[0] in COMMANDS and HELP & {*arguments}:
        print(help_of(arguments[0], in_full="--help-all" in arguments))
        sys.exit(0)
    program = _program(next((each for each in arguments if each in COMMANDS), None))
    try:
        with distributed.sharing_rows():
            program(_one_flag_each(arguments), prog_name="uqtool")
    except UnreadableRowsError as error:
        can_skip = arguments[0] == "predict" and "--skip-unreadable" not in arguments
        advice = "\n--skip-unreadable marks such rows, and goes on." if can_skip else ""
        _stop(f"{error}{advice}", BAD_INPUT)
    except UndecidedError as error:
        command = [] if arguments[0] == "run" else ["uqtool", *arguments]
        _stop(error.with_command(command), BAD_INPUT)
    except InputError as error:
        _stop(str(error), BAD_INPUT)
    except FitError as error:
        _stop(f"{error} Nothing was written.", FAILED)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            _stop(
                "The disk is full. Earlier results are whole. Free some space, or run `uqtool "
                "cache --clear`; $UQTOOL_CACHE moves the cache.",
                FAILED,
            )
        if error.filename is None:
            raise
        _stop(
            f"Cannot use {error.filename}: {error.strerror}. Check the path and its permissions.",
            BAD_INPUT,
        )


def _stop(message: str, code: int) -> None:
    from uqtool.messages import printable

    print(f"Error: {printable(message)}", file=sys.stderr)
    sys.exit(code)

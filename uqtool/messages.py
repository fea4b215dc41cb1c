"""Guesses, warnings and progress. All go to stderr, and the first two into the report as well."""

import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.text import Text

from uqtool import distributed

PLAIN_PROGRESS_SECONDS = 15.0


@dataclass
class Transcript:
    quiet: bool = False
    silent: bool = False  # not even warnings are shown
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


_current: ContextVar[Transcript | None] = ContextVar("transcript", default=None)
_stderr = Console(stderr=True, soft_wrap=True)


@contextmanager
def recording(quiet: bool, *, silent: bool = False) -> Iterator[Transcript]:
    token = _current.set(Transcript(quiet=quiet or not distributed.is_first(), silent=silent))
    try:
        yield transcript()
    finally:
        _current.reset(token)


def transcript() -> Transcript:
    return _current.get() or Transcript(quiet=True)


@contextmanager
def collecting() -> Iterator[Transcript]:
    """Yield a transcript that, once the block ends, holds what was newly said in it."""
    record, said = transcript(), Transcript()
    notes, warnings = len(record.notes), len(record.warnings)
    yield said
    said.notes, said.warnings = record.notes[notes:], record.warnings[warnings:]


def retract(said: Transcript) -> None:
    """Keep out of the report what no longer holds."""
    record = transcript()
    record.notes[:] = [each for each in record.notes if each not in said.notes]
    record.warnings[:] = [each for each in record.warnings if each not in said.warnings]


def note(message: str, *, cells: str = "") -> None:
    """Tell the user of something done on their behalf. `cells` is as for `warn`."""
    record = transcript()
    if message not in record.notes:
        record.notes.append(message)
        show(f"{message} {cells}".rstrip())


def warn(message: str, *, cells: str = "") -> None:
    """Tell the user why a result may mislead. Not even `--quiet` hides it.

    The message goes into reports and checkpoints. Whatever quotes the user's data belongs in
    `cells`, which only the terminal shows.
    """
    record = transcript()
    if message not in record.warnings:
        record.warnings.append(message)
        if distributed.is_first() and not record.silent:
            text = printable(f"{message} {cells}".rstrip())
            _stderr.print(Text.assemble(("Warning: ", "bold yellow"), text))


def show(text: str) -> None:
    """Print to the terminal alone, unless `--quiet`."""
    if not transcript().quiet:
        _stderr.print(Text(printable(text), style="dim"))


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def listing(items: Iterable[object], limit: int = 8) -> str:
    names = [str(item) for item in items]
    shown = ", ".join(name if len(name) <= 60 else f"{name[:57]}..." for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


@contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts work as done. Shows a bar, or plain lines in a log."""
    if transcript().quiet:
        yield lambda amount: None
    elif _stderr.is_terminal:
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=_stderr, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(printable(description).replace("[", r"\["), total=total)
            yield lambda amount: bar.advance(task, amount)
    else:
        yield _PlainProgress(printable(description), total).advance


@contextmanager
def status(description: str) -> Iterator[Callable[[str], None]]:
    """Yield a function that names the present step of work whose length is unknown."""
    if transcript().quiet:
        yield lambda step: None
    elif _stderr.is_terminal:
        with _stderr.status(Text(description)) as spinner:
            yield lambda step: spinner.update(Text(f"{description}: {step}"))
    else:
        print(description, file=sys.stderr, flush=True)
        yield _PlainProgress(description, 0).say


class _PlainProgress:
    def __init__(self, description: str, total: int) -> None:
        self.description, self.total, self.done = description, total, 0
        self.started = self.last_line = time.monotonic()
        if total:
            print(f"{description}: 0/{total}", file=sys.stderr, flush=True)

    def advance(self, amount: int) -> None:
        self.done += amount
        left = (time.monotonic() - self.started) * (self.total / max(self.done, 1) - 1)
        self.say(f"{self.done}/{self.total}, about {timedelta(seconds=round(left))} left")

    def say(self, step: str) -> None:
        if time.monotonic() - self.last_line >= PLAIN_PROGRESS_SECONDS:
            self.last_line = time.monotonic()
            print(f"{self.description}: {step}", file=sys.stderr, flush=True)


def number(value: float | None, signed: bool = False, like: float | None = None) -> str:
    """Write about three useful digits, or as many decimals as `like` would get."""
    if value is None:
        return "n/a"
    size = abs(value if like is None else like)
    if 0 < size < 1e-4 or size >= 1e6:
        return format(value, "+" * signed + (".1e" if size < 1 else ".2e"))
    magnitude = math.floor(math.log10(size)) if size else 0
    decimals = 1 - magnitude if magnitude < -3 else min(3, max(0, 3 - magnitude))
    return format(value, f"{'+' if signed else ''},.{decimals}f")


def percent(share: float, decimals: int | None = None) -> str:
    """Never round to 0% or 100% what is not."""
    if decimals is None:
        decimals = int(0 < min(share, 1 - share) < 0.095 and abs(share - round(share, 2)) > 1e-9)
    if 0 < min(share, 1 - share) < 0.0005:
        return "under 0.1%" if share < 0.5 else "over 99.9%"
    return f"{share:.{decimals}%}"

"""The errors that uqtool raises on purpose, and the fixes for those of its libraries."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from typing import Any

TESTED = ">=5.18,<=5.27.1"

LONGEST_CAUSE = 600  # characters

Choices = Mapping[tuple[str, ...], str]  # the arguments for each reading, and what it would read


class InputError(ValueError):
    """Something the user gave cannot be used. The message names the cause and the fix."""


class UnreadableRowsError(InputError):
    """Some rows cannot be read, though others may be."""

    SHOWN = 20

    def __init__(self, problems: dict[int, str]) -> None:
        super().__init__(problems)
        self.problems = problems  # by each row's position

    def __str__(self) -> str:
        messages = list(self.problems.values())
        if len(messages) == 1:
            return messages[0]
        rest = [f"And {len(messages) - self.SHOWN:,} more."] * (len(messages) > self.SHOWN)
        return "\n  ".join(
            [f"{len(messages):,} rows cannot be read.", *messages[: self.SHOWN], *rest]
        )


class UndecidedError(InputError):
    """The rows can be read in several ways, and nothing says which is meant."""

    SHOWN = 16

    def __init__(self, cause: str, choices: Choices) -> None:
        super().__init__(cause, choices)
        self.cause, self.choices = cause, choices

    def __str__(self) -> str:
        return self.with_command([])

    def with_command(self, command: Sequence[str]) -> str:
        def line(choice: tuple[str, ...]) -> str:
            """A choice of labels takes the place of one that was given."""
            pairs = zip(["", *command], command, strict=False)
            kept = [x for last, x in pairs if "--label-column" not in (last, x.partition("=")[0])]
            return shlex.join([*(kept if "--label-column" in choice else command), *choice])

        lines = [f"{line(choice)}  # {what}" for choice, what in self.choices.items()]
        if (hidden := len(lines) - self.SHOWN) > 0:
            lines[self.SHOWN // 2 : -self.SHOWN // 2] = [f"... and {hidden:,} more"]
        return "\n  ".join([f"{self.cause} Say which:", *lines])


class FitError(RuntimeError):
    """A solver diverged, or ended on a head that is not worth keeping."""


def private(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError as error:
        raise InputError(
            f"uqtool needs {type(owner).__name__}.{name}, which transformers "
            f"{version('transformers')} lacks. Install a version that has it: "
            f"pip install 'transformers{TESTED}'."
        ) from error


def cause_of(error: BaseException) -> str:
    """Return the whole message, whose later lines often hold the reason."""
    text = re.sub(r"\(Request ID: [^)]*\)", "", str(error))
    return " ".join(text.split())[:LONGEST_CAUSE] or type(error).__name__


def known_fix(error: BaseException) -> str | None:
    """Return the fix for a failure that is not a wrong name. The clients wrap their errors."""
    for each in _chain(error):
        status, kind = _status(each), type(each).__name__
        if kind == "GatedRepoError" or "is a gated dataset" in str(each):
            return "It is gated: accept its terms on its Hub page, then run `hf auth login`."
        if kind == "RevisionNotFoundError":
            return "It has no such branch, tag or commit. Check --revision."
        if status == 429:
            return "The Hub limits your requests (429). Wait, or run `hf auth login` for more."
        if status >= 500:
            return f"The Hub or its mirror is failing ({status}). Try again later."
        if isinstance(each, OSError) and each.filename and not isinstance(each, FileNotFoundError):
            return "The download cannot be stored. Set HF_HOME to a writable folder with room."
    return None


def is_not_found(error: BaseException) -> bool:
    return any(_status(each) == 404 for each in _chain(error))


def _status(error: BaseException) -> int:
    return getattr(getattr(error, "response", None), "status_code", 0)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__

"""The errors that uqtool raises on purpose. Only the command line prints them."""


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


class FitError(RuntimeError):
    """A solver diverged, or ended on a head that is not worth keeping."""

"""What the commands ask of a model, whatever its task."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from uqtool.data.inputs import Inputs
from uqtool.data.rows import Rows
from uqtool.data.table import Table
from uqtool.metrics.estimates import Groups
from uqtool.sampling import Positions
from uqtool.tasks.base import Task
from uqtool.tasks.scored import Scored

STORED_MODELS = ("fitted", "original", "temperature")  # in the order of a report


class Predictor(Protocol):
    @property
    def task(self) -> Task: ...

    def predictions(
        self, inputs: Inputs, name: str, cached: bool = True, tables: Sequence[Table] = ()
    ) -> Iterator[dict[str, Any]]:
        """Yield the columns that `predict` writes, a batch of rows at a time.

        `tables` are those that the inputs were read from, if any.
        """

    def unreadable(self, inputs: Inputs) -> dict[int, str]:
        """Return, by position, why the model cannot take a row, such as an over-long prompt."""

    def score(self, rows: Rows) -> Scored: ...

    def thresholds(self, fit_rows: int | None) -> dict[str, Any]:
        """Return the settings and the thresholds of its decisions, if it makes any."""

    def groups(self, rows: Rows) -> Groups:
        """Return the rows' groups, joined wherever their inputs are copies or near-copies."""

    def latent_space(self, rows: Rows) -> dict[str, Any] | None:
        """Return what the report can draw of these rows, if the model has a latent space."""

    def modules(self) -> list[nn.Module]:
        """Return everything that must move when the model moves to another device."""

    def forward(self, first: Tensor | None, batch: Mapping[str, Tensor]) -> Any:
        """Run on the network's own tensors, of which the first may come without its name."""


class HeldOut(NamedTuple):
    """Some of the test rows, with a model that never saw them."""

    predictor: Predictor
    rows: Rows  # as that model reads them
    positions: Positions  # among the test rows

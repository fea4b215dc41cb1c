"""What a fit on the depths is given besides the fitting rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from uqtool.heads.base import FitData
from uqtool.heads.depth.fusion import Blocks
from uqtool.heads.depth.head import Layout


class Extra(NamedTuple):
    """Further inputs that went through the backbone."""

    last: Tensor
    depths: Tensor
    origin: Tensor  # a name's class, or the fitting row that a copy was made from


def _in_memory(rows: int, like: Tensor) -> Tensor:
    return like.new_empty(rows, like.shape[1])


@dataclass(frozen=True, kw_only=True)
class Depths:
    layout: Layout  # of `FitData.layers["depths"]`
    names: Extra | None = None
    copies: Extra | None = None  # without them, all rows share one temperature
    allocate: Callable[[int, Tensor], Tensor] = _in_memory

    def blocks(self, data: FitData, rows: Tensor) -> Blocks:
        return [each[rows] for each in self.layout(data.features, data.layers["depths"])]

    def to_gauge(self, data: FitData, rows: Tensor) -> Blocks:
        blocks = self.layout(data.features, data.layers["depths"])
        return [each[rows] for each in self.layout.to_gauge(blocks)]

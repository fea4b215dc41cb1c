"""What `uqtool.json` holds. Format 1 is for good: a new field needs a default."""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError, field_validator

from uqtool import __version__
from uqtool.backbones.depths import Tap
from uqtool.backbones.generator import Generation
from uqtool.backbones.spec import BackboneSpec
from uqtool.data.inputs import Inputs
from uqtool.data.relations import Grouping
from uqtool.data.schema import InputSchema, TargetSchema
from uqtool.data.splits import Origin
from uqtool.data.table import Table
from uqtool.decisions.policy import Decisions
from uqtool.errors import InputError
from uqtool.options.tasks import TASKS
from uqtool.options.values import Dtype
from uqtool.tasks.base import Task
from uqtool.tasks.registry import find_task


class Method(BaseModel, extra="forbid", frozen=True):
    name: str  # a head's name, `nvib`, or `none` for a plain model
    settings: dict[str, Any] = {}
    details: dict[str, Any] = {}  # what the fit or the search chose


class DataRecord(BaseModel, extra="forbid", frozen=True):
    name: str
    fit_rows: int
    test_rows: int
    division: str  # how the rows got their roles, in words
    test: Origin
    test_digest: str
    ood_label: str | None = None
    grouping: Grouping = Grouping()
    is_split: bool = False  # by uqtool, from one table
    folds: int | None = None  # if given, the test rows are fitting rows, scored out of fold


class NvibRecord(BaseModel, extra="forbid", frozen=True):
    taus: dict[str, dict[str, float | None]]  # if `tuned`, only a description: each group's means
    tuned: bool = False  # by gradient; the numbers are stored beside the prior
    layers: dict[str, int]
    plain_only: bool = True  # those layers call a kernel on plain linear layers; others were left
    prior_data: str
    prior_rows: int
    prior_mass: dict[str, float]  # by layer, on validation rows


class UpdateRecord(BaseModel, extra="forbid", frozen=True):
    time: str
    rows: int
    digest: str  # of all its rows, in any order
    figures: dict[str, dict[str, Any]]  # on those rows, before anything was learnt from them


class ModuleRecord(BaseModel, extra="forbid", frozen=True):
    architecture: str
    weights_hash: str


_installed = cache(version)  # which parses a package's whole description


def library_versions() -> dict[str, str]:
    return {"uqtool": __version__} | {n: _installed(n) for n in ("torch", "transformers", "timm")}


class Manifest(BaseModel, extra="forbid", frozen=True):
    task: str
    labels: list[str]  # the classes in order, or the regression targets
    method: Method
    heads: dict[str, str] = {}  # the kind of each model's head
    original: Literal["checkpoint", "probe", "zero-shot"] = "checkpoint"
    backbone: BackboneSpec | None = None
    taps: list[Tap] = []  # where the fitted head reads the backbone, besides its last layer
    bundled: bool = False
    dtype: Dtype = "float32"  # of the backbone, in the fit
    module: ModuleRecord | None = None  # a plain torch module, which the caller supplies
    preprocessing: dict[str, Any] = {}
    nvib: NvibRecord | None = None
    generation: Generation | None = None
    token_temperatures: dict[str, float] = {}  # of a generator's `fitted` and `temperature`
    inputs: InputSchema
    targets: TargetSchema
    decisions: Decisions = Decisions()
    data: DataRecord | None = None
    updates: list[UpdateRecord] = []
    fit_figures: dict[str, dict[str, Any]] = {}  # from the fit's report, once an update replaces it
    seed: int
    warnings: list[str] = []  # of the fit; every later report repeats them
    versions: dict[str, str] = Field(default_factory=library_versions)

    @field_validator("task")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in TASKS:
            raise ValueError(name)
        return name

    @property
    def fit_rows(self) -> int | None:
        return self.data.fit_rows if self.data else None

    def build_task(self) -> Task:
        return find_task(self.task)(self.task, self.labels, self.targets)

    def read_inputs(self, table: Table, given: Sequence[str] = ()) -> Inputs:
        return self.build_task().read_inputs(self.inputs, table, given, self.targets.columns)

    @classmethod
    def parse(cls, stored: dict[str, Any], where: object) -> "Manifest":
        try:
            return cls.model_validate(stored)
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"]))
            raise InputError(
                f"{where} uses something that this uqtool does not know ({field}). Upgrade uqtool."
            ) from error

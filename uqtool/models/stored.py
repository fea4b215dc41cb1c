"""From options to a running model, and between a model and its checkpoint folder."""

import json
import os
import shutil
from dataclasses import dataclass, fields
from pathlib import Path, PureWindowsPath
from typing import Any, cast

import torch
from torch import nn

from uqtool import checkpoint
from uqtool.backbones.extractor import Extractor, Runnable, Variant, pinned
from uqtool.backbones.loading.load import choose_device
from uqtool.backbones.loading.locate import Located, canonical_name
from uqtool.backbones.sources import Precomputed
from uqtool.backbones.spec import LOADER, BackboneSpec, Runtime
from uqtool.checkpoint import Tensors, tensors_digest
from uqtool.data.overlap import Seen
from uqtool.decisions.conformal import ConformalScores
from uqtool.decisions.ood import Detector
from uqtool.decisions.outcomes import Outcomes
from uqtool.decisions.reference import Reference
from uqtool.errors import InputError
from uqtool.heads.base import Head
from uqtool.heads.table import KINDS
from uqtool.models.base import STORED_MODELS, Predictor
from uqtool.models.heads import HeadPredictor, Member
from uqtool.models.manifest import Decisions, Manifest, NvibRecord
from uqtool.models.migrations import upgraded
from uqtool.models.policy import refuse_unmet
from uqtool.models.private import remembered_hashes, with_paths
from uqtool.models.structured import StructuredPredictor
from uqtool.models.text import TextPredictor
from uqtool.options.declare import flag
from uqtool.options.groups import ModelOptions
from uqtool.options.parse import warn_if_given
from uqtool.options.values import Dtype
from uqtool.tasks.base import HeadTask, refuse_options
from uqtool.tasks.generation import TextGeneration
from uqtool.tasks.structured import StructuredTask
from uqtool.tasks.table import STRUCTURED_TASKS
from uqtool.tasks.text_layout import overridden

HEAD_FILE, NVIB_FILE, SPLIT_FILE = checkpoint.TENSOR_FILES
TUNED = "tuned."  # before the names of fitted numbers, in NVIB_FILE


def runtime_of(options: Any, dtype: Dtype = "float32") -> Runtime:
    """`dtype` serves where the options name none."""
    given = {f.name: getattr(options, f.name) for f in fields(Runtime) if hasattr(options, f.name)}
    device = choose_device(given.get("device", "cpu"))
    if device == "cuda" and "LOCAL_RANK" in os.environ:
        device = f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
    given |= {"device": device, "dtype": given.get("dtype") or dtype}
    return Runtime(**given)


def open_backbone(model: str, options: ModelOptions, runtime: Runtime) -> Extractor:
    settings = {each.name: getattr(options, each.name) for each in fields(ModelOptions)}
    if options.weights is None:
        model = canonical_name(model)
    else:
        settings["weights"] = str(Path(options.weights).expanduser().resolve())
    if options.revision and (options.weights or Path(model).is_absolute()):
        if options.weights or not Path(model, "adapter_config.json").exists():
            raise InputError(f"--revision is for models on the Hub, not for {model}. Leave it out.")
        settings |= {"revision": None, "base_revision": options.revision}
    return Extractor(
        *pinned(BackboneSpec(model=model, loader=LOADER, **settings), runtime), runtime
    )


def refuse_model_options(options: Any, spec: BackboneSpec | None) -> None:
    if spec is None:
        warn_if_given(options, ["dtype", "compile", "batch_size"], "without a MODEL's files")
    for name in (each.name for each in fields(ModelOptions)):
        if getattr(options, name, None) not in (None, getattr(spec, name, None)):
            cause = (
                "would change the checkpoint's features" if spec else "needs a MODEL to apply to"
            )
            raise InputError(f"{flag(name)} {cause}. Leave it out.")


def nvib_variant(record: NvibRecord, tensors: Tensors) -> Variant | None:
    from uqtool.nvib import Taus, attach

    taus = Taus.from_json(record.taus)

    def apply(model: Runnable) -> None:
        controls = attach(model.network, model.probe)
        controls.load_prior({k: x for k, x in tensors.items() if not k.startswith(TUNED)})
        if record.tuned:
            tuned = {k.removeprefix(TUNED): x for k, x in tensors.items() if k.startswith(TUNED)}
            controls.load_tuned(tuned)
        else:
            controls.taus = taus

    if taus.is_identity:
        return None
    key = f"nvib/{json.dumps(record.taus, sort_keys=True)}/{tensors_digest(tensors)}"
    return Variant(key, apply)


@dataclass
class Stored:
    """A checkpoint, read and verified. Its backbone is found only when asked for."""

    folder: Path
    manifest: Manifest
    files: dict[str, Tensors]

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Stored":
        folder = Path(path).expanduser()
        manifest, files = checkpoint.read(folder)
        return cls(folder, with_paths(Manifest.parse(manifest, folder), folder), files)

    def extractor(self, runtime: Runtime) -> Extractor | None:
        if (spec := self.manifest.backbone) is None:
            return None
        found = spec
        if self.manifest.bundled:
            bundle = checkpoint.file_of(self.folder, checkpoint.BUNDLE).resolve()
            place = (
                {"weights": str(bundle / PureWindowsPath(spec.weights).name)}
                if spec.weights
                else {"model": str(bundle)}
            )
            found = spec.model_copy(update=place)
        nvib = self.manifest.nvib
        variant = nvib_variant(nvib, self.files[NVIB_FILE]) if nvib else None
        return Extractor(*pinned(found, runtime), runtime, variant)

    def open(self, options: Any) -> tuple[Manifest, Predictor]:
        """Return the manifest as the options override it, and the model that it describes."""
        task, runtime = self.manifest.build_task(), runtime_of(options, self.manifest.dtype)
        refuse_options(type(task), options)
        refuse_model_options(options, self.manifest.backbone)
        changes: dict[str, Any] = {"decisions": self.manifest.decisions.overridden(options)}
        changes["dtype"] = runtime.dtype
        if changes["decisions"].coverage_column not in (None, self.manifest.decisions.coverage_by):
            raise InputError("--coverage-by can name a column only in a fit. Fit again with it.")
        plain = extractor = self.extractor(runtime)
        if extractor is not None and extractor.variant and self.manifest.method.name == "nvib":
            plain = extractor.changed(None)
        if extractor is not None:
            extractor.tap(self.manifest.taps)
        predictor: Predictor
        if isinstance(task, TextGeneration):
            assert extractor and plain and self.manifest.generation
            changes["generation"] = overridden(self.manifest.generation, options, plain.located)
            models = {"fitted": extractor, "original": plain, "temperature": plain}
            temperatures = self.manifest.token_temperatures
            predictor = TextPredictor(task, changes["generation"], models, temperatures)
        elif task.name in STRUCTURED_TASKS:
            if getattr(options, "max_new_tokens", None):
                raise InputError(
                    "--max-new-tokens would change the calibrated answers. Fit again with it."
                )
            predictor = self._structured(
                cast(StructuredTask, task), extractor, changes["decisions"], runtime
            )
        else:
            tensors = self._head_tensors(runtime)
            source = plain or Precomputed(taps=self.manifest.taps)
            members = {name: Member(source, self._head(name, tensors)) for name in STORED_MODELS}
            predictor = HeadPredictor(
                task=cast(HeadTask, task),
                members=members | {"fitted": Member(extractor or source, members["fitted"].head)},
                decisions=changes["decisions"],
                tabular=self.manifest.inputs.is_tabular,
                detector=Detector.from_tensors(tensors, "detector."),
                conformal=ConformalScores.from_tensors(tensors, "held_out."),
                reference=Reference.from_tensors(tensors, "reference.")
                if "reference.scores" in tensors
                else None,
            )
        if changes["decisions"] != self.manifest.decisions or getattr(options, "target_error", 0):
            refuse_unmet(predictor.thresholds(self.manifest.fit_rows))
        return self.manifest.model_copy(update=changes), predictor

    def seen(self) -> Seen:
        split_by = self.manifest.data.grouping.split_by if self.manifest.data else []
        return Seen.from_tensors(self.files[SPLIT_FILE] | remembered_hashes(self.folder), split_by)

    def _structured(
        self,
        task: StructuredTask,
        extractor: Extractor | None,
        decisions: Decisions,
        runtime: Runtime,
    ) -> StructuredPredictor:
        tensors = self._head_tensors(runtime)
        features, inputs = extractor or Precomputed(taps=self.manifest.taps), self.manifest.inputs
        return StructuredPredictor(
            task=task,
            source=task.source(features, inputs.prompting),
            heads={
                name: task.head_type.from_tensors(tensors, f"{name}.") for name in STORED_MODELS
            },
            decisions=decisions,
            tabular=inputs.is_tabular,
            detector=Detector.from_tensors(tensors, "detector."),
            outcomes=Outcomes.from_tensors(tensors, "held_out."),
            reference=Reference.from_tensors(tensors, "reference."),
        )

    def _head_tensors(self, runtime: Runtime) -> Tensors:
        return {key: x.to(runtime.device) for key, x in upgraded(self.files[HEAD_FILE]).items()}

    def _head(self, name: str, tensors: Tensors) -> Head:
        if (kind := self.manifest.heads[name]) not in KINDS:
            raise InputError(f"{self.folder} has a {kind} head. Upgrade uqtool to read it.")
        return KINDS[kind].from_tensors(tensors, f"{name}.")


def head_tensors(predictor: HeadPredictor | StructuredPredictor) -> Tensors:
    return nn.ModuleDict(predictor.stored_parts()).state_dict()


def bundle(located: Located, folder: Path) -> None:
    for file in (*located.weights, *located.settings):
        target = folder / file.relative_to(located.folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
    (folder / ".bundled").touch()
    if located.base is not None:
        bundle(located.base, folder / "base")

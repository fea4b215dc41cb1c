"""From options to a running model, and between a model and its checkpoint folder."""

import json
import os
import shutil
from dataclasses import dataclass, fields
from pathlib import Path, PureWindowsPath
from typing import Any

import torch

from uqtool.backbones.extractor import Extractor, Variant, pinned
from uqtool.backbones.features import FeatureSource, Precomputed, Runnable
from uqtool.backbones.loading.entry import choose_device
from uqtool.backbones.loading.locate import ModelFiles, canonical_name
from uqtool.backbones.spec import LOADER, BackboneSpec, Runtime
from uqtool.data.matching import read_classes
from uqtool.data.overlap import FITTED, FittedRowHashes
from uqtool.data.schema import InputSchema, TargetSchema
from uqtool.decisions.policy import Decisions
from uqtool.errors import InputError
from uqtool.heads.base import Linear
from uqtool.heads.baselines import unscaled
from uqtool.heads.registry import KINDS
from uqtool.messages import warn
from uqtool.options.commands import LoadOptions
from uqtool.options.groups import GenerationOptions, ModelOptions
from uqtool.options.parse import refuse_given
from uqtool.options.values import Dtype, flag
from uqtool.predictor.manifest import Manifest, Method, NvibRecord
from uqtool.predictor.migrations import upgraded
from uqtool.predictor.predictor import STORED_MODELS, STORED_PARTS, Member, Predictor, generators
from uqtool.predictor.private import remembered_hashes, with_paths
from uqtool.storage import checkpoint
from uqtool.storage.checkpoint import Tensors, tensors_digest
from uqtool.tasks.base import Task
from uqtool.tasks.zero_shot import zero_shot

HEAD_FILE, NVIB_FILE, SPLIT_FILE = checkpoint.TENSOR_FILES
TUNED = "tuned."  # before the names of fitted numbers, in NVIB_FILE


def runtime_of(options: Any, dtype: Dtype = "float32") -> Runtime:
    """`dtype` serves where the options name none."""
    given = {f.name: getattr(options, f.name) for f in fields(Runtime) if hasattr(options, f.name)}
    device = choose_device(options.device)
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
    spec = BackboneSpec(model=model, loader=LOADER, **settings)
    return Extractor(*pinned(spec, runtime), runtime)


def refuse_model_options(options: Any, spec: BackboneSpec | None) -> None:
    if spec is None:
        running = ["dtype", "compile", "batch_size"]
        refuse_given(options, running, "needs a MODEL's files to apply to")
    cause = "would change the checkpoint's features" if spec else "needs a MODEL to apply to"
    for name in (each.name for each in fields(ModelOptions)):
        if getattr(options, name, None) not in (None, getattr(spec, name, None)):
            raise InputError(f"{flag(name)} {cause}. Leave it out.")


def nvib_variant(record: NvibRecord, tensors: Tensors) -> Variant | None:
    from uqtool.nvib import Taus, attach

    taus = Taus.from_json(record.taus)

    def apply(model: Runnable) -> None:
        controls = attach(model.network, model.probe, plain_only=record.plain_only)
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
    """A checkpoint's content. Its backbone is found only when asked for."""

    folder: Path  # where it was read from, or is to go
    manifest: Manifest
    files: dict[str, Tensors]
    hashes: Tensors | None = None  # that only this machine keeps, unless they are in its cache

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Stored":
        folder = Path(path).expanduser()
        manifest, files = checkpoint.read(folder)
        return cls(folder, with_paths(Manifest.parse(manifest, folder), folder), files)

    def extractor(self, runtime: Runtime) -> Extractor | None:
        if (spec := self.manifest.backbone) is None:
            return None
        if self.manifest.bundled:
            bundle = checkpoint.file_of(self.folder, checkpoint.BUNDLE).resolve()
            if spec.weights:
                place = {"weights": str(bundle / PureWindowsPath(spec.weights).name)}
            else:
                place = {"model": str(bundle)}
            spec = spec.model_copy(update=place)
        nvib = self.manifest.nvib
        variant = nvib_variant(nvib, self.files[NVIB_FILE]) if nvib else None
        return Extractor(*pinned(spec, runtime), runtime, variant)

    def open(self, options: Any) -> tuple[Manifest, Predictor]:
        """Return the manifest as the options override it, and the model that it describes."""
        manifest, task = self.manifest, self.manifest.build_task()
        runtime = runtime_of(options, manifest.dtype)
        decisions = manifest.decisions.overridden(options)
        task.refuse_options(options)
        refuse_given(
            options, task.fixed_options, "would change what was calibrated, and needs a new fit"
        )
        if options.task != manifest.task:
            refuse_given(options, ["task"], f"is {manifest.task} for this checkpoint")
        refuse_model_options(options, manifest.backbone)
        if decisions.coverage_column not in (None, manifest.decisions.coverage_by):
            raise InputError("--coverage-by can name a column only in a fit. Fit again with it.")
        changes: dict[str, Any] = {"decisions": decisions, "dtype": runtime.dtype}
        plain = fitted = self.extractor(runtime) or Precomputed(taps=manifest.taps)
        if isinstance(fitted, Extractor):
            if fitted.variant and manifest.method.name == "nvib":
                plain = fitted.changed(None)
            fitted.tap(manifest.taps)
        if manifest.generation is not None:
            assert isinstance(plain, Extractor)
            given = options if isinstance(options, GenerationOptions) else GenerationOptions()
            generation = manifest.generation.overridden(given, plain.located)
            changes["generation"] = generation
            sources = {"fitted": fitted, "original": plain, "temperature": plain}
            members = generators(task, sources, generation, manifest.token_temperatures)
            predictor = Predictor(task=task, members=members, decisions=decisions)
        else:
            predictor = self._with_heads(task, decisions, fitted, plain, runtime.device)
            if decisions != manifest.decisions or getattr(options, "target_error", None):
                predictor.policy.refuse_unmet(manifest.fit_rows)
        return manifest.model_copy(update=changes), predictor

    def seen(self, kind: str = FITTED) -> FittedRowHashes:
        split_by = self.manifest.data.grouping.split_by if self.manifest.data else []
        return FittedRowHashes.from_tensors(
            self.files[SPLIT_FILE] | self.private_hashes(), split_by, kind
        )

    def private_hashes(self) -> Tensors:
        return remembered_hashes(self.folder) if self.hashes is None else self.hashes

    def _with_heads(
        self,
        task: Task,
        decisions: Decisions,
        fitted: FeatureSource,
        plain: FeatureSource,
        device: str,
    ) -> Predictor:
        """The baselines read the `plain` source, which has no NVIB."""
        tensors = {k: x.to(device) for k, x in upgraded(self.files[HEAD_FILE]).items()}
        schema, stored = self.manifest.inputs, {key.partition(".")[0] for key in tensors}
        readers = {each: task.reader(each, schema.prompting) for each in {plain, fitted}}
        parts: dict[str, Any] = {
            name: kind.from_tensors(tensors, f"{name}.")
            for name, kind in STORED_PARTS.items()
            if name in stored
        }
        members = {}
        for name in (name for name in STORED_MODELS if name in self.manifest.heads):
            kind = self.manifest.heads[name]
            if (head_type := task.head_type or KINDS.get(kind)) is None:
                raise InputError(f"{self.folder} has a {kind} head. Upgrade uqtool to read it.")
            head = head_type.from_tensors(tensors, f"{name}.")
            members[name] = Member(readers[fitted if name == "fitted" else plain], head)
        return Predictor(task=task, members=members, decisions=decisions, schema=schema, **parts)


def bundle(located: ModelFiles, folder: Path) -> None:
    for file in (*located.weights, *located.settings):
        target = folder / file.relative_to(located.folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
    (folder / ".bundled").touch()
    if located.base is not None:
        bundle(located.base, folder / "base")


def open_model(options: LoadOptions) -> tuple[Manifest, Predictor]:
    if options.classes:
        return open_zero_shot(options)
    return Stored.read(options.checkpoint).open(options)


def open_zero_shot(options: LoadOptions) -> tuple[Manifest, Predictor]:
    """Return a plain model that predicts the --classes from their names."""
    if checkpoint.names_checkpoint(model := options.checkpoint):
        raise InputError("A checkpoint knows its classes. Leave --classes out.")
    runtime, names = runtime_of(options), read_classes(options.classes)
    extractor = open_backbone(model, ModelOptions(), runtime)
    if (found := zero_shot(extractor, names)) is None:
        raise InputError(
            f"{model} cannot tell these classes by name. That takes words as names, and a "
            "sentence-transformers model, an NLI model, CLIP or SigLIP. Else label some rows."
        )
    modality = extractor.located.modality
    manifest = Manifest(
        task="classification",
        labels=names,
        method=Method(name="none"),
        inputs=InputSchema(modality=modality, columns=[modality]),
        targets=TargetSchema(columns=["label"]),
        decisions=Decisions(ood_score="entropy").overridden(options),
        seed=0,
    )
    task, layer = manifest.build_task(), Linear(weight=found.head.weight, bias=found.head.bias)
    task.refuse_options(options)
    refuse_given(options, ["coverage", "ood_score", "adapt"], "needs a fitted head")
    member = Member(task.reader(extractor, found.settings), unscaled(layer).to(runtime.device))
    warn(
        "Nothing is calibrated: these probabilities come from class names alone, and there are no "
        "sets or outlier flags. Label some rows with `uqtool select`, and run `uqtool fit-head`."
    )
    members = {"fitted": member, "original": member}
    return manifest, Predictor(task=task, members=members, decisions=manifest.decisions)

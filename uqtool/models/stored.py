"""From options to a running model, and between a model and its checkpoint folder."""

import hashlib
import json
import os
import shutil
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import nn

from uqtool import checkpoint, distributed
from uqtool.backbones.extractor import Extractor, Variant, pinned
from uqtool.backbones.loading.load import choose_device
from uqtool.backbones.loading.locate import Located, canonical_name
from uqtool.backbones.spec import BackboneSpec, Runtime
from uqtool.checkpoint import Tensors
from uqtool.decisions.conformal import ConformalScores
from uqtool.decisions.ood import Detector
from uqtool.errors import InputError
from uqtool.files import surviving_folder
from uqtool.heads.table import KINDS
from uqtool.models.heads import Member, Predictor
from uqtool.models.manifest import Manifest
from uqtool.models.text import Writer
from uqtool.options.commands import ModelOptions

HEAD_FILE, NVIB_FILE, SPLIT_FILE = checkpoint.TENSOR_FILES
STORED_MODELS = ("fitted", "original", "temperature")  # in the order of a report


def runtime_of(options: Any) -> Runtime:
    given = {f.name: getattr(options, f.name) for f in fields(Runtime) if hasattr(options, f.name)}
    device = choose_device(given.get("device", "cpu"))
    if device == "cuda" and distributed.processes() > 1:
        device = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
    given["device"] = device
    return Runtime(**given)


def open_backbone(model: str, options: ModelOptions, runtime: Runtime) -> Extractor:
    settings = {each.name: getattr(options, each.name) for each in fields(ModelOptions)}
    if options.weights is None:
        model = canonical_name(model)
    else:
        settings["weights"] = str(Path(options.weights).expanduser().resolve())
    return Extractor(*pinned(BackboneSpec(model=model, **settings), runtime), runtime)


def refuse_model_options(options: ModelOptions, spec: BackboneSpec | None) -> None:
    for name in (each.name for each in fields(ModelOptions)):
        if getattr(options, name) not in (None, getattr(spec, name, None)):
            cause = (
                "would change the checkpoint's features" if spec else "needs a MODEL to apply to"
            )
            raise InputError(f"--{name.replace('_', '-')} {cause}. Leave it out.")


def nvib_variant(taus: dict[str, Any], prior: Tensors) -> Variant | None:
    from uqtool.nvib import Taus, attach

    def apply(network: nn.Module) -> None:
        controls = attach(network)
        controls.load_prior(prior)
        controls.taus = Taus.from_json(taus)

    if Taus.from_json(taus).is_identity:
        return None
    return Variant(f"nvib/{json.dumps(taus, sort_keys=True)}/{tensors_digest(prior)}", apply)


def tensors_digest(tensors: Tensors) -> str:
    parts = (name.encode() + tensors[name].cpu().numpy().tobytes() for name in sorted(tensors))
    return hashlib.sha256(b"".join(parts)).hexdigest()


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
        return cls(surviving_folder(folder), Manifest.parse(manifest, folder), files)

    def extractor(self, runtime: Runtime) -> Extractor | None:
        if (spec := self.manifest.backbone) is None:
            return None
        found = spec
        if self.manifest.bundled:
            bundle = (self.folder / checkpoint.BUNDLE).resolve()
            place = (
                {"weights": str(bundle / Path(spec.weights).name)}
                if spec.weights
                else {"model": str(bundle)}
            )
            found = spec.model_copy(update=place)
        nvib = self.manifest.nvib
        variant = nvib_variant(nvib.taus, self.files[NVIB_FILE]) if nvib else None
        return Extractor(*pinned(found, runtime), runtime, variant)

    def model(self, runtime: Runtime) -> Predictor | Writer:
        manifest, extractor = self.manifest, self.extractor(runtime)
        plain = extractor
        if extractor is not None and extractor.variant and manifest.method.name == "nvib":
            plain = extractor.changed(None)
        if manifest.generation is not None:
            assert extractor is not None and plain is not None
            return Writer(manifest, {"fitted": extractor, "original": plain})
        tensors = {name: each.to(runtime.device) for name, each in self.files[HEAD_FILE].items()}
        if unknown := set(manifest.heads.values()) - KINDS.keys():
            raise InputError(f"{self.folder} has a {min(unknown)} head. Upgrade uqtool to read it.")
        members = {
            name: Member(
                extractor if name == "fitted" else plain,
                KINDS[manifest.heads[name]].from_tensors(tensors, f"{name}."),
            )
            for name in STORED_MODELS
        }
        return Predictor(
            manifest=manifest,
            members=members,
            detector=Detector.from_tensors(tensors, "detector."),
            held_out=ConformalScores.from_tensors(tensors, "held_out."),
            device=runtime.device,
        )


def head_tensors(predictor: Predictor) -> Tensors:
    parts: dict[str, Any] = {
        name: predictor.members[name].head for name in predictor.manifest.heads
    }
    parts |= {"detector": predictor.detector, "held_out": predictor.held_out}
    return nn.ModuleDict(parts).state_dict()


def bundle(located: Located, folder: Path) -> None:
    for file in (*located.weights, *located.settings):
        target = folder / file.relative_to(located.folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
    (folder / ".bundled").touch()
    if located.base is not None:
        bundle(located.base, folder / "base")

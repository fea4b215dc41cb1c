"""Finding a model's files, and what they hold, without loading it."""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from uqtool.backbones.loading.hub import cached_folder, download, matches
from uqtool.backbones.spec import BackboneSpec, Runtime
from uqtool.errors import InputError
from uqtool.options.values import Modality
from uqtool.storage.cache_folder import cache_folder
from uqtool.storage.places import find_model
from uqtool.storage.writing import replacing_file

SETTINGS_FILES = (
    *("config.json", "*_config.json", "config_sentence_transformers.json", "modules.json"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "*.index.json"),
    *("vocab*", "merges.txt", "*.model", "*.spm", "*.codes", "*.tiktoken", "*.py"),
)
TOKENIZER_FILES = (  # the rest of those that any tokenizer of transformers reads
    *("*_vocab.json", "dict.txt", "word_shape.json", "word_pronunciation.json", "emoji.json"),
    *("byte_maps.json", "normalizer.json", "*.tokenizer", "tekken.json", "chat_template.*"),
    "config_setfit.json",  # shows that a trained head is set aside
)
# Only names that the libraries load by themselves, so that the hashed file is the one they read.
SAFE_WEIGHTS = ("model.safetensors", "model*-of-*.safetensors", "adapter_model.safetensors")
PICKLED_WEIGHTS = ("pytorch_model.bin", "pytorch_model-*-of-*.bin", "adapter_model.bin")
TRAINING_SUFFIXES = (".ckpt", ".pth", ".pt", ".tar")
MODULE_FOLDERS = "[0-9]_*"  # of a sentence-transformers model


@dataclass(frozen=True, kw_only=True)
class ModelFiles:
    folder: Path
    library: Literal["timm", "transformers"]
    modality: Modality
    revision: str | None = None
    weights: list[Path]
    settings: list[Path]
    base: "ModelFiles | None" = None  # of an adapter

    def json(self, name: str) -> Any:
        return read_json(self.folder / name)

    def hashes(self) -> tuple[str, str]:
        """Return one hash of the weights and one of everything else."""
        inherited = self.base.hashes() if self.base else ("", "")
        weights, settings = (
            hashlib.sha256("".join([start, *map(file_hash, files)]).encode()).hexdigest()
            for start, files in zip(inherited, (self.weights, self.settings), strict=True)
        )
        return weights, settings


def read_json(path: Path) -> Any:
    """Return the file's content, or an empty dict where there is no such file."""
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Save the model again.") from error


def chat_template(folder: Path) -> str:
    """Return the text of the folder's chat templates, if it has any."""
    if (file := folder / "chat_template.jinja").exists():
        return file.read_text(encoding="utf-8")
    return str(read_json(folder / "tokenizer_config.json").get("chat_template") or "")


def file_hash(path: Path) -> str:
    """Return the file's SHA-256, remembered for as long as the file is untouched."""
    status = path.stat()
    state = (path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
    memo = cache_folder("hashes") / hashlib.sha256(repr(state).encode()).hexdigest()
    if memo.exists() and re.fullmatch(rb"[0-9a-f]{64}", remembered := memo.read_bytes()):
        return remembered.decode()
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if status.st_size > 2**24:
        with suppress(OSError), replacing_file(memo, private=True) as draft:
            draft.write_text(digest)
    return digest


def canonical_name(model: str) -> str:
    """Return a folder as an absolute path, and a timm name as its Hub id."""
    if isinstance(found := find_model(model), Path):
        return str(found.resolve())
    model = found
    if "/" in model:
        return model
    import timm

    if not timm.is_model(model):
        return model
    try:
        hub_id = timm.models.get_pretrained_cfg(model).hf_hub_id  # type: ignore[union-attr]
    except RuntimeError as error:
        raise InputError(f"timm has no weights called {model} ({error}).") from error
    if not hub_id:
        raise InputError(f"timm has no pretrained {model}. Pass a file of weights with --weights.")
    return hub_id


def locate(spec: BackboneSpec, runtime: Runtime) -> ModelFiles:
    if spec.weights is not None:
        return _weights_file(Path(spec.weights), runtime)
    if not (folder := Path(spec.model)).is_absolute():
        return _already_here(spec, runtime) or _fetch(spec, runtime)
    if not folder.is_dir():
        raise InputError(
            f"The model's folder, {folder}, is gone. Put it back, or set UQTOOL_MODELS to the "
            f"folder that holds {folder.name}. A fit with --bundle needs neither."
        )
    return _describe(folder, spec, runtime)


def _already_here(spec: BackboneSpec, runtime: Runtime) -> ModelFiles | None:
    """Return a pinned Hub model without the network, if all of its files have been fetched."""
    if spec.weights_hash and (folder := cached_folder(spec.model, spec.revision)):
        with suppress(InputError):  # another library may have fetched only some of the files
            located = _describe(folder, spec, runtime)
            if located.hashes() == (spec.weights_hash, spec.settings_hash):
                return located
    return None


def _fetch(spec: BackboneSpec, runtime: Runtime) -> ModelFiles:
    safe = _everywhere(*_settings_files(spec), *SAFE_WEIGHTS)
    folder = download(spec.model, spec.revision, safe)
    if runtime.allow_pickle:
        patterns = _everywhere(*PICKLED_WEIGHTS)
        if any(file.parent == folder for file in _files(folder, SAFE_WEIGHTS)):
            patterns = [each for each in patterns if "/" in each]
        folder = download(spec.model, spec.revision, safe + patterns)
    return _describe(folder, spec, runtime)


def _describe(folder: Path, spec: BackboneSpec, runtime: Runtime) -> ModelFiles:
    config, adapter = read_json(folder / "config.json"), read_json(folder / "adapter_config.json")
    if not isinstance(config, dict) or not isinstance(adapter, dict):
        raise InputError(f"The configuration in {folder} is no JSON object. Save the model again.")
    if not config and not adapter:
        saved = [each for each in sorted(folder.glob("*")) if each.suffix in TRAINING_SUFFIXES]
        if saved and Path(spec.model).is_absolute():
            raise InputError(
                f"{spec.model} has no config.json. If {saved[0].name} holds timm weights, give "
                f"the architecture as MODEL and add --weights {saved[0]}."
            )
        raise InputError(
            f"{spec.model} has no config.json, so it is no transformers or timm model. Give the "
            "folder that `save_pretrained` or `timm.models.save_for_hf` wrote."
        )
    weights = _weights(folder, bool(adapter), spec.model, runtime)
    named = config.get("transformers_weights", SAFE_WEIGHTS[0])
    if named.removesuffix(".index.json") != SAFE_WEIGHTS[0]:
        raise InputError(
            f"{spec.model} keeps its weights in {named}. Load it in transformers, and save it "
            "again with `save_pretrained`."
        )
    base = _adapter_base(folder, adapter, spec, runtime) if adapter else None
    is_timm = "architecture" in config and "model_type" not in config
    return ModelFiles(
        folder=folder,
        library="timm" if is_timm else "transformers",
        modality="image" if is_timm else base.modality if base else _modality(folder),
        revision=None if Path(spec.model).is_absolute() else folder.name,
        weights=weights,
        settings=_files(folder, _settings_files(spec)),
        base=base,
    )


def _settings_files(spec: BackboneSpec) -> tuple[str, ...]:
    return SETTINGS_FILES if spec.loader == 1 else (*SETTINGS_FILES, *TOKENIZER_FILES)


def _weights(folder: Path, is_adapter: bool, model: str, runtime: Runtime) -> list[Path]:
    """Return the files that will be loaded: in each folder, pickles only for want of others."""
    safe, pickled = (
        [f for f in _files(folder, each) if f.name.startswith("adapter") == is_adapter]
        for each in (SAFE_WEIGHTS, PICKLED_WEIGHTS)
    )
    pickled = [file for file in pickled if file.parent not in {each.parent for each in safe}]
    has_weights = any(file.parent == folder for file in safe + pickled)
    if not has_weights or (pickled and not runtime.allow_pickle):
        raise InputError(
            f"{model} lacks weights in safetensors form (model.safetensors). If it has pickled "
            "ones (pytorch_model.bin) and you trust their source, pass --allow-pickle."
        )
    return safe + pickled


def _weights_file(path: Path, runtime: Runtime) -> ModelFiles:
    if not path.is_file():
        raise InputError(
            f"There is no file {path}. Correct --weights or, for a checkpoint, set UQTOOL_MODELS "
            "to the folder that holds it."
        )
    if path.suffix != ".safetensors" and not runtime.allow_pickle:
        raise InputError(f"{path} is a pickle. If you trust its source, pass --allow-pickle.")
    return ModelFiles(
        folder=path.parent, library="timm", modality="image", weights=[path], settings=[]
    )


def _adapter_base(
    folder: Path, adapter: dict[str, Any], spec: BackboneSpec, runtime: Runtime
) -> ModelFiles:
    if (folder / "base").is_dir():  # as --bundle lays it out
        return locate(BackboneSpec(model=str(folder / "base"), loader=spec.loader), runtime)
    if not (name := adapter.get("base_model_name_or_path")):
        raise InputError(f"{folder}: set base_model_name_or_path in adapter_config.json.")
    revision = spec.base_revision or adapter.get("revision")
    base = BackboneSpec(model=canonical_name(name), revision=revision, loader=spec.loader)
    if spec.base_revision and Path(base.model).is_absolute():
        raise InputError(f"--revision is for a base on the Hub, not for {name}. Leave it out.")
    return locate(base, runtime)


def _everywhere(*patterns: str) -> list[str]:
    return [*patterns, *(f"{MODULE_FOLDERS}/{pattern}" for pattern in patterns)]


def _files(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    files = sorted([*folder.glob("*"), *folder.glob(f"{MODULE_FOLDERS}/*")])
    return [f for f in files if f.is_file() and matches(f.name, patterns)]


def _modality(folder: Path) -> Modality:
    processor = read_json(folder / "processor_config.json")
    nested = processor.get("image_processor") or processor.get("feature_extractor")
    settings = read_json(folder / "preprocessor_config.json") or nested
    config = read_json(folder / "config.json")
    if _is_a_language_model_that_sees(folder, config):
        return "text"
    if settings and "sampling_rate" in settings:
        return "audio"
    # A text classifier made from a multimodal model keeps an image processor that it never uses.
    classifies_text = "ForSequenceClassification" in str(config.get("architectures"))
    if (settings and not classifies_text) or config.get("model_type") == "timm_wrapper":
        return "image"
    if not _files(folder, ("tokenizer*", "vocab*", "*.model", "*.spm", "*.tokenizer")):
        raise InputError(
            f"{folder} has neither a tokenizer nor preprocessor_config.json, so its inputs cannot "
            "be prepared. Call `save_pretrained` on its tokenizer or processor, with this folder."
        )
    return "text"


def _is_a_language_model_that_sees(folder: Path, config: dict[str, Any]) -> bool:
    """A captioner, such as BLIP, writes nothing without an image."""
    writes = "ForConditionalGeneration" in str(config.get("architectures"))
    if not writes or "vision_config" not in config:
        return False
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL

    return config.get("model_type") in CAUSAL or bool(chat_template(folder))

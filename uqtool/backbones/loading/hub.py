"""Fetching a model's files from the Hub, or from a mirror of it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub as hub

from uqtool.errors import InputError, cause_of, is_not_found, known_fix
from uqtool.messages import listing

FILES_AT_ONCE = 8
CACHED_SECONDS, UNCACHED_SECONDS = 10, 120  # to wait for a model's listing
# No feature depends on these, unless on a model's own code, whose import fails aloud.
SPARE_FILES = ("*.py", "data_config.json", "train*_config.json")


def download(model: str, revision: str | None, patterns: list[str]) -> Path:
    """Return the folder of one commit, which holds every file that matches a pattern."""
    is_here = cached_folder(model, revision) is not None
    seconds = CACHED_SECONDS if is_here else UNCACHED_SECONDS
    try:
        with hub.utils.disable_progress_bars() if is_here else nullcontext():
            return _snapshot(model, revision, patterns, seconds)
    except InputError:
        raise
    except Exception as error:  # the client has a different type for each way a request can fail
        fix = known_fix(error) or (
            "Check the name. For a private model run `hf auth login`; with no network, give a "
            "folder."
        )
        raise InputError(
            f"{model} is no folder here, and could not be fetched from the Hub "
            f"({cause_of(error)}). {fix}"
        ) from error


def cached_folder(model: str, revision: str | None) -> Path | None:
    """Return the folder of an earlier download, which may hold only some of the files."""
    files = (_cached(model, name, revision) for name in ("config.json", "adapter_config.json"))
    return next((file.parent for file in files if file), None)


def _snapshot(model: str, revision: str | None, patterns: list[str], seconds: float) -> Path:
    """Fetch file by file, as `from_pretrained` does.

    `snapshot_download` asks for a listing by commit. Where a mirror has none, it fails, or returns
    whichever files another program left in the cache.
    """
    try:
        info = hub.model_info(model, revision=revision, timeout=seconds)
    except Exception:
        with suppress(FileNotFoundError):  # an earlier download serves when the Hub does not
            return Path(
                hub.snapshot_download(
                    model, revision=revision, allow_patterns=patterns, local_files_only=True
                )
            )
        raise
    listed = [each.rfilename for each in info.siblings or ()]
    wanted = [name for name in listed if matches(name, patterns)]
    first = min(
        wanted, key=lambda name: (name != "config.json", "/" in name), default="config.json"
    )
    file = _cached(model, first, revision)
    if file is None or info.sha not in file.parts:  # else no further request can stall
        file = Path(hub.hf_hub_download(model, first, revision=revision))
    folder = file.parents[first.count("/")]
    # Weights come last, so that a partial copy is not taken for the model when the Hub is down.
    weights = [name for name in wanted if name.endswith((".safetensors", ".bin"))]
    for names in ([name for name in wanted if name not in weights], weights):
        with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
            served = list(pool.map(lambda name: _is_fetched(model, name, folder.name), names))
        absent = [name for name, is_served in zip(names, served, strict=True) if not is_served]
        if needed := [name for name in absent if not matches(name, SPARE_FILES)]:
            raise InputError(
                f"The Hub lists {listing(needed)} for {model} but does not serve it, and the model "
                "would not be the same without it. Set HF_ENDPOINT to a complete mirror, or give a "
                "folder that holds the whole model."
            )
    return folder


def _cached(model: str, name: str, revision: str | None) -> Path | None:
    file = hub.try_to_load_from_cache(model, name, revision=revision)
    return Path(file) if isinstance(file, str) else None


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch(name, each) for each in patterns)


def _is_fetched(model: str, name: str, commit: str) -> bool:
    """A mirror's listing may be of another commit than the one that it serves."""
    try:
        hub.hf_hub_download(model, name, revision=commit)
    except Exception as error:
        if is_not_found(error):
            return False
        raise
    return True

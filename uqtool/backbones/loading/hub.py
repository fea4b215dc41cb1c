"""Fetching a model's files from the Hub, or from a mirror of it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub as hub

from uqtool.errors import InputError
from uqtool.hub_errors import cause_of, is_not_found, known_fix
from uqtool.messages import listing, note

FILES_AT_ONCE = 8


def download(model: str, revision: str | None, patterns: list[str]) -> Path:
    """Return the folder of one commit, which holds every file that matches a pattern."""
    is_here = isinstance(hub.try_to_load_from_cache(model, "config.json"), str)
    silence = is_here and not hub.utils.are_progress_bars_disabled()
    if silence:
        hub.utils.disable_progress_bars()
    try:
        return _snapshot(model, revision, patterns)
    except Exception as error:  # the client has a different type for each way a request can fail
        fix = known_fix(error) or (
            "Check the name. For a private model run `hf auth login`; with no network, give a "
            "folder."
        )
        raise InputError(
            f"{model} is no folder here, and could not be fetched from the Hub "
            f"({cause_of(error)}). {fix}"
        ) from error
    finally:
        if silence:
            hub.utils.enable_progress_bars()


def _snapshot(model: str, revision: str | None, patterns: list[str]) -> Path:
    """Fetch file by file, as `from_pretrained` does.

    `snapshot_download` asks for a listing by commit. Where a mirror has none, it fails, or returns
    whichever files another program left in the cache.
    """
    try:
        listed = [
            each.rfilename for each in hub.model_info(model, revision=revision).siblings or ()
        ]
    except Exception:
        with suppress(FileNotFoundError):  # an earlier download serves when the Hub does not
            return Path(
                hub.snapshot_download(
                    model, revision=revision, allow_patterns=patterns, local_files_only=True
                )
            )
        raise
    wanted = [name for name in listed if any(fnmatch(name, each) for each in patterns)]
    first = min(
        wanted, key=lambda name: (name != "config.json", "/" in name), default="config.json"
    )
    folder = Path(hub.hf_hub_download(model, first, revision=revision)).parents[first.count("/")]
    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        served = list(pool.map(lambda name: _is_fetched(model, name, folder.name), wanted))
    if absent := [name for name, is_served in zip(wanted, served, strict=True) if not is_served]:
        note(
            f"{model} is loaded without {listing(absent)}, which the Hub lists but does not serve."
        )
    return folder


def _is_fetched(model: str, name: str, commit: str) -> bool:
    """A mirror's listing may be of another commit than the one that it serves."""
    try:
        hub.hf_hub_download(model, name, revision=commit)
    except Exception as error:
        if is_not_found(error):
            return False
        raise
    return True

"""`cache`: show or clear what uqtool keeps between runs."""

from typing import Any

from uqtool.backbones.feature_cache import cached_models
from uqtool.options.commands import CacheOptions
from uqtool.storage.cache_folder import cache_root, clear


def cache(options: CacheOptions) -> dict[str, Any]:
    entries = [
        {"model": model, "rows": rows, "bytes": size} for model, rows, size in cached_models()
    ]
    if options.clear:
        clear()
    return {"folder": str(cache_root()), "entries": entries, "cleared": options.clear}

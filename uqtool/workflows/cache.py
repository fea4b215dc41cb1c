"""`cache`: show or clear what uqtool keeps between runs."""

import shutil
from typing import Any

from uqtool.backbones.cache import cached_models
from uqtool.files import cache_root
from uqtool.options.commands import CacheOptions

PARTS = ("features", "hashes", "trials")


def cache(options: CacheOptions) -> dict[str, Any]:
    entries = [
        {"model": model, "rows": rows, "bytes": size} for model, rows, size in cached_models()
    ]
    if options.clear:
        for part in PARTS:  # never the folder itself, which the user may share with other files
            shutil.rmtree(cache_root() / part, ignore_errors=True)
    return {"folder": str(cache_root()), "entries": entries, "cleared": options.clear}

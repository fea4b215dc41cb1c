"""Features on disk, found by each row's content.

A folder holds one model's features in shards. A shard appears by a rename and never changes, so
jobs share the cache without locks, and a killed pass loses only its last few seconds.
"""

import hashlib
import json
import os
import time
import uuid
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from uqtool.backbones.spec import BackboneInfo, OwnHead
from uqtool.backbones.stages import Stage
from uqtool.messages import warn
from uqtool.storage.cache_folder import cache_folder
from uqtool.storage.writing import replacing_file

SHARD_BYTES = 2**26
SHARD_SECONDS = 10.0
Columns = dict[str, Tensor]  # each with one entry a row

_resumed: ContextVar[set[Path] | None] = ContextVar("resumed", default=None)


def cache_key(identity: str) -> str:
    return hashlib.sha256(identity.encode()).hexdigest()[:32]


@contextmanager
def only_for_resuming() -> Iterator[None]:
    """What is cached inside this block goes when the block ends well."""
    token = _resumed.set(paths := set[Path]())
    try:
        yield
    finally:
        _resumed.reset(token)
    for path in paths:
        path.unlink(missing_ok=True)


class FeatureCache:
    def __init__(self, key: str, extra: str | None = None) -> None:
        """`extra` is a column that only some shards have, as NAME/what its values depend on."""
        self.folder, self._extra = cache_folder("features") / key, extra
        self._keys: list[NDArray[np.bytes_]] = []
        self._pending: dict[str, list[Tensor]] = defaultdict(list)
        self._last_write = time.monotonic()

    def read(self, digests: NDArray[np.bytes_]) -> Iterator[tuple[NDArray[np.int64], Columns]]:
        """Yield the positions among the sorted, distinct `digests` that each shard has."""
        resumed = _resumed.get()
        resumable = [] if resumed is None else sorted(self.folder.glob("*.resume"))
        for path in [*sorted(self.folder.glob("*.shard")), *resumable]:
            try:
                with safe_open(path, "pt") as shard:
                    names = {name for name in list(shard.keys()) if "/" not in name} - {"keys"}
                    if self._extra and self._extra not in list(shard.keys()):
                        continue
                    keys = _checked(shard, "keys").numpy().view("S16")[:, 0]
                    positions = np.searchsorted(digests, keys).clip(max=len(digests) - 1)
                    if not (found := digests[positions] == keys).any():
                        continue
                    columns = {
                        name.partition("/")[0]: _checked(shard, name)[found]
                        for name in filter(None, [*names, self._extra])
                    }
            except (SafetensorError, FileNotFoundError):  # damaged, or cleared by another job
                path.unlink(missing_ok=True)
                continue
            with suppress(OSError):  # the cache may be read-only
                os.utime(path)
            if resumed is not None and path.suffix == ".resume":
                resumed.add(path)
            yield positions[found], columns

    def add(self, digests: NDArray[np.bytes_], columns: Columns) -> None:
        self._keys.append(digests)
        for name, values in columns.items():
            is_extra = self._extra and self._extra.startswith(f"{name}/")
            self._pending[str(self._extra) if is_extra else name].append(values)
        size = sum(each.nbytes for parts in self._pending.values() for each in parts)
        if size > SHARD_BYTES or time.monotonic() - self._last_write > SHARD_SECONDS:
            self.flush()

    def flush(self) -> None:
        if self._keys:
            keys = torch.from_numpy(np.concatenate(self._keys).view(np.uint8).reshape(-1, 16))
            columns = {name: torch.cat(parts) for name, parts in self._pending.items()}
            self._keys, self._pending = [], defaultdict(list)
            path = self.folder / f"{uuid.uuid4().hex}.shard"
            if (resumed := _resumed.get()) is not None:
                resumed.add(path := path.with_suffix(".resume"))
            _write(path, {"keys": keys, **columns})
        self._last_write = time.monotonic()

    def read_info(self) -> BackboneInfo | None:
        try:
            with safe_open(self.folder / "card", "pt") as file:
                tensors = {name: _checked(file, name) for name in list(file.keys())}
            fields = json.loads(tensors.pop("card").numpy().tobytes())
            stages = tuple(Stage._make([*at, tuple(shape)]) for *at, shape in fields["stages"])
        except (SafetensorError, OSError, KeyError):
            return None
        head = fields["own_head"] and OwnHead(**fields["own_head"] | tensors)
        fields |= {"own_head": head, "warnings": tuple(fields["warnings"]), "stages": stages}
        return BackboneInfo(**fields)

    def write_info(self, info: BackboneInfo, model: str) -> None:
        fields = asdict(info)
        head = fields["own_head"] or {}
        tensors = {name: head.pop(name).contiguous() for name in ("weight", "bias") if head}
        tensors["card"] = torch.frombuffer(
            bytearray(json.dumps(fields), "ascii"), dtype=torch.uint8
        )
        _write(self.folder / "card", tensors, model=model)


def cached_models() -> list[tuple[str, int, int]]:
    """Return the model, the rows and the bytes of each folder in the cache."""
    entries = []
    for info in sorted(cache_folder("features").glob("*/card")):
        try:
            with safe_open(info, "np") as file:
                model = file.metadata()["model"]
            shards = [*info.parent.glob("*.shard"), *info.parent.glob("*.resume")]
            keys = []
            for path in shards:
                with safe_open(path, "np") as shard:
                    keys.append(shard.get_tensor("keys").view("S16")[:, 0])
            rows = len(np.unique(np.concatenate(keys))) if keys else 0
            entries.append((model, rows, sum(path.stat().st_size for path in [info, *shards])))
        except (SafetensorError, FileNotFoundError):
            continue
    return entries


def _checksum(values: Tensor) -> str:
    return str(zlib.crc32(values.flatten().view(torch.uint8).numpy().data))


def _checked(file: Any, name: str) -> Tensor:
    values = file.get_tensor(name)
    if (file.metadata() or {}).get(f"crc32/{name}") != _checksum(values):
        raise SafetensorError(f"{name} does not have its checksum")
    return values


def _write(path: Path, tensors: Columns, **metadata: str) -> None:
    metadata |= {f"crc32/{name}": _checksum(values) for name, values in tensors.items()}
    try:
        path.parent.mkdir(0o700, exist_ok=True)
        with replacing_file(path, private=True) as draft:
            draft.write_bytes(save(tensors, metadata))
    except OSError as error:  # the run itself needs no cache
        warn(
            f"Features could not be cached in {path.parents[1]} ({error.strerror}), so the next "
            "run will compute them again. Run `uqtool cache`, or set UQTOOL_CACHE."
        )

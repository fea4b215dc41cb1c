"""Features for any rows: from the cache where it has them, and only else from the model."""

import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from uqtool.backbones.backbone import CHECKED_ROWS, Backbone
from uqtool.backbones.batching import (
    Items,
    Positions,
    SecondLook,
    gather,
    plan_batches,
    prefetched,
    regroup,
    token_counts,
)
from uqtool.backbones.depths import Tap, relocated
from uqtool.backbones.feature_cache import Columns, FeatureCache, cache_key
from uqtool.backbones.features import Features, FeatureSource, Runnable
from uqtool.backbones.loading.entry import load_backbone, refuse_idle_options
from uqtool.backbones.loading.examination import examine_long_text
from uqtool.backbones.loading.locate import ModelFiles, locate
from uqtool.backbones.preprocessing import Batch, Preprocessor, TextPreprocessor
from uqtool.backbones.spec import BackboneInfo, BackboneSpec, Runtime
from uqtool.errors import InputError, UnreadableRowsError
from uqtool.memory import BackOff
from uqtool.messages import note, progress, status

FEATURES_VERSION = 4  # raise it with any change to how inputs become features


@dataclass(frozen=True)
class Variant:
    """A change made to the network after it is loaded."""

    key: str  # must differ wherever the features would
    apply: Callable[[Runnable], object]


@dataclass(frozen=True)
class Condenser:
    """Stands in for the depths of many rows, which would be too much to keep."""

    key: str  # must differ wherever the result would
    apply: Callable[[Tensor, Tensor], Tensor]  # to the last layer and the depths


def pinned(spec: BackboneSpec, runtime: Runtime) -> tuple[BackboneSpec, ModelFiles]:
    """Find the model's files, and record their hashes or hold them to those on record."""
    located = locate(spec, runtime)
    refuse_idle_options(spec, located)
    weights, settings = located.hashes()
    for part, stored, found in (
        ("weights", spec.weights_hash, weights),
        ("configuration or tokenizer files", spec.settings_hash, settings),
    ):
        if stored not in ("", found):
            raise InputError(
                f"The {part} of {spec.weights or spec.model} have changed since the checkpoint "
                "was fitted, so its head no longer applies. Restore them, or fit again."
            )
    found_now = {"weights_hash": weights, "settings_hash": settings, "revision": located.revision}
    base = located.base and located.base.revision
    return spec.model_copy(update=found_now | {"base_revision": base}), located


class Extractor(FeatureSource):
    unit_length = False  # of the last layer, though the cache holds it as it came

    def __init__(
        self,
        spec: BackboneSpec,
        located: ModelFiles,
        runtime: Runtime,
        variant: Variant | None = None,
    ) -> None:
        self.spec, self.located, self.runtime, self.variant = spec, located, runtime, variant
        identity = (
            FEATURES_VERSION,
            version(located.library),
            spec.model_dump_json(exclude={"model", "revision", "base_revision", "weights"}),
            spec.model if spec.weights else "",
            runtime.dtype,
            runtime.trust_remote_code,
            variant and variant.key,
        )
        self.key = cache_key(repr(identity))
        self._cache = FeatureCache(self.key)
        self.shared: dict[str, Any] = {}  # between the variants of one model
        self._logits_checked = self._is_compiled = self._is_parked = False
        self._variants: weakref.WeakSet[Extractor] = weakref.WeakSet([self])  # of one model
        self._second_look = SecondLook()
        self._relocated: Sequence[Tap] = ()

    def changed(self, variant: Variant | None) -> "Extractor":
        other = Extractor(self.spec, self.located, self.runtime, variant)
        other._variants, other.shared = self._variants, self.shared
        self._variants.add(other)
        return other

    def tap(self, taps: Sequence[Tap]) -> None:
        """From now on, give these taps' values side by side as the layer `depths`."""
        self.taps = list(taps)
        self._second_look = SecondLook()

    @cached_property
    def info(self) -> BackboneInfo:  # type: ignore[override]
        return self._cache.read_info() or self._on_the_device()[1]

    @property
    def backbone(self) -> Backbone:
        backbone, info = self._on_the_device()
        if self.taps != self._relocated and (self.taps or backbone.taps):
            backbone.taps = relocated(self.taps, backbone.network, info.stages)
            self._relocated = list(self.taps)
        if self.runtime.compile and not self._is_compiled:  # only now are the taps known
            backbone.compile_blocks()
            self._is_compiled = True
        return backbone

    @property
    def network(self) -> Backbone:
        return self.backbone

    @property
    def preprocessor(self) -> Preprocessor:
        return self.backbone.preprocessor

    def forward(self, first: Tensor | None, batch: Mapping[str, Tensor]) -> Features:
        backbone, preprocessor = self.backbone, self.preprocessor
        name = "input_ids" if isinstance(preprocessor, TextPreprocessor) else "pixel_values"
        given = {**batch, **({} if first is None else {name: first})}
        if isinstance(preprocessor, TextPreprocessor) and (parts := regroup(given, preprocessor)):
            found = Features.join([backbone(backbone.place(part)) for _, part in parts])
            return self._scaled(found.take(np.concatenate([rows for rows, _ in parts]).argsort()))
        return self._scaled(backbone(backbone.place(given)))

    @property
    def runnable(self) -> Backbone:
        return self.backbone

    def differentiable(self, items: Items) -> Features:
        return self._scaled(self.backbone(self.backbone.prepare([items[0]])))

    def _scaled(self, found: Features) -> Features:
        return replace(found, last=normalize(found.last)) if self.unit_length else found

    def _on_the_device(self) -> tuple[Backbone, BackboneInfo]:
        """A GPU holds one variant of a model at a time, and the others wait on the CPU."""
        if self.runtime.device != "cpu":
            for other in self._variants:
                if other is not self and "_loaded" in vars(other) and not other._is_parked:
                    other._loaded[0].cpu()
                    other._is_parked = True
            if self._is_parked:
                self._loaded[0].to(self.runtime.device)
                self._is_parked = False
        return self._loaded

    @cached_property
    def _loaded(self) -> tuple[Backbone, BackboneInfo]:
        with status(f"Loading {self.spec.model}"):
            backbone, info = load_backbone(self.spec, self.located, self.runtime)
        if self.variant is not None:
            self.variant.apply(backbone)
        self._cache.write_info(info, self.spec.model)
        return backbone, info

    def features(
        self, items: Items, name: str, *, cached: bool = True, condenser: Condenser | None = None
    ) -> Features:
        if not len(items):
            return Features(torch.empty(0, self.info.width))
        compute, extra = partial(self._compute, items, name, condenser), None
        if self.taps:
            identity = repr((self.taps, condenser and condenser.key))
            extra = f"{'condensed' if condenser else 'depths'}/{cache_key(identity)}"
        columns = gather(items.digests, compute, FeatureCache(self.key, extra) if cached else None)
        if self.located.modality == "image":
            del columns["cut"]
        elif cut := int(columns["cut"].sum()):
            limit = self.info.preprocessing.get("max_length")
            size = f"{limit} tokens (--max-length)" if limit else "30 seconds"
            note(f"{name}: {cut} of {len(items)} rows were cut to {size}.")
        return self._scaled(Features(columns.pop("last"), columns))

    def unreadable(self, items: Items) -> dict[int, str]:
        """Return, by position, why the model cannot be given a row."""
        if isinstance(preprocessor := self.backbone.preprocessor, TextPreprocessor):
            try:
                token_counts(items, np.arange(len(items)), preprocessor)
            except UnreadableRowsError as error:
                return error.problems
        return {}

    def _compute(
        self, items: Items, name: str, condenser: Condenser | None, rows: Positions
    ) -> Iterator[tuple[Positions, Columns]]:
        backbone, lengths = self.backbone, None
        if isinstance(backbone.preprocessor, TextPreprocessor):
            lengths = token_counts(items, rows, backbone.preprocessor)
        BackOff()(lambda _: self._check(items, rows, lengths), 1)
        with progress(f"Reading {name}", len(rows)) as advance:
            for positions, columns in run_backbone(backbone, items, rows, self.runtime, lengths):
                advance(len(positions))
                if condenser is not None:
                    columns["condensed"] = condenser.apply(columns["last"], columns.pop("depths"))
                yield positions, columns

    def _check(self, items: Items, rows: Positions, lengths: Positions | None) -> None:
        if not self._logits_checked:
            self.backbone.check_logits([items[row] for row in rows[:CHECKED_ROWS]])
            self._logits_checked = True
        if lengths is not None:
            self._second_look(
                lengths, lambda at: examine_long_text(self.backbone, *(items[x] for x in rows[at]))
            )


def run_backbone(
    backbone: Backbone, items: Items, rows: Positions, runtime: Runtime, lengths: Positions | None
) -> Iterator[tuple[Positions, Columns]]:
    """Yield positions among `rows`, a batch at a time, with their features.

    `lengths` are the rows' `token_counts`, if they are texts.
    """
    preprocessor, on_gpu = backbone.preprocessor, runtime.device != "cpu"
    too_long = None
    if isinstance(preprocessor, TextPreprocessor) and lengths is not None:
        too_long = lengths > preprocessor.max_length
        lengths = lengths.clip(max=preprocessor.max_length)

    def prepare(positions: Positions) -> tuple[Positions, Batch, Tensor]:
        decoded = [items[row] for row in rows[positions]]
        batch = preprocessor(decoded)
        if on_gpu:
            with torch.cuda.device(runtime.device):  # or each thread would claim memory on GPU 0
                batch = {name: values.pin_memory() for name, values in batch.items()}
        cut = preprocessor.is_cut(decoded) if too_long is None else too_long[positions]
        return positions, batch, torch.tensor(cut)

    @torch.no_grad()
    def forward(batch: Batch, part: slice) -> Features:
        return backbone(backbone.place({k: v[part] for k, v in batch.items()})).to("cpu")

    # A tokenizer is not safe to share between threads, and is quick.
    workers = min(8, os.cpu_count() or 1) if on_gpu and lengths is None else 1
    back_off = BackOff()
    batches = plan_batches(len(rows), lengths, preprocessor, runtime)
    for positions, batch, cut in prefetched(prepare, batches, workers):
        features = Features.join(back_off(partial(forward, batch), len(positions)))
        columns = {"last": features.last, "cut": cut, **features.layers}
        finite = [x.isfinite().all(dim=1) for x in (features.last, *features.layers.values())]
        if len(broken := (~torch.stack(finite).all(dim=0)).nonzero()):
            raise InputError(
                f"{items.where(rows[positions[int(broken[0])]])}: the model's features are not "
                "finite. Try --dtype float32, or remove the row."
            )
        yield positions, columns

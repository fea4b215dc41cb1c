"""A reader of rows that each give any number of units, such as words, boxes or passages."""

import inspect
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from uqtool.backbones.batching import Items, Positions, gather
from uqtool.backbones.extractor import Extractor
from uqtool.backbones.feature_cache import Columns, FeatureCache, cache_key
from uqtool.backbones.features import Features, FeatureSource
from uqtool.backbones.loading.entry import explaining_failure, placed
from uqtool.backbones.loading.locate import ModelFiles
from uqtool.backbones.precision import without_tf32
from uqtool.errors import InputError
from uqtool.memory import BackOff
from uqtool.messages import listing, progress, status


def architecture_of(located: ModelFiles | None) -> str:
    config = (located.base or located).json("config.json") if located else {}
    return "".join(config.get("architectures") or ())


class Loaded(NamedTuple):
    network: Any
    preprocessor: Any

    def placed(self, batch: Any) -> dict[str, Tensor]:
        like = next(self.network.parameters())
        return {k: x.to(like if x.is_floating_point() else like.device) for k, x in batch.items()}

    def probe(self) -> Tensor:
        batch = dict(self.preprocessor(self.preprocessor.probes()[:1]))
        if "decoder_input_ids" in inspect.signature(self.network.forward).parameters:
            batch["decoder_input_ids"] = torch.arange(3)[None]
        return self.network(**self.placed(batch))[0]


class ModelReader(FeatureSource):
    """Runs a transformers model with its own head, one row at a time, so no row moves another."""

    version: str  # must change wherever the features would
    auto_class: str  # of transformers

    def __init__(self, extractor: FeatureSource, settings: Any = None) -> None:
        assert isinstance(extractor, Extractor)
        self.extractor, self.settings = extractor, settings or {}
        self.key = cache_key(f"{self.version}/{extractor.key}/{sorted(self.settings.items())}")

    def read(self, item: Any) -> Columns:
        """Return one row's `last`, any further layers of a fixed size, and any `units`."""
        raise NotImplementedError

    @property
    def network(self) -> Any:
        return self.runnable.network

    @cached_property
    def runnable(self) -> Loaded:
        from uqtool.backbones.loading.pretrained import read_model

        spec, located, runtime = self.extractor.spec, self.extractor.located, self.extractor.runtime
        with status(f"Loading {spec.model}"), explaining_failure(spec):
            network, preprocessor, missing = read_model(self.auto_class, spec, located, runtime)
        # The one is used only in training, and the other counts batches.
        if lacking := [x for x in missing if not x.endswith(("masked_spec_embed", "_tracked"))]:
            raise InputError(
                f"The files of {spec.model} lack {listing(sorted(lacking), 4)}, so it would answer "
                "at random. Give a model that was trained for this task, or save it whole again."
            )
        FeatureCache(self.key).write_info(self.info, spec.model)
        loaded = Loaded(placed(network, runtime), preprocessor)
        if self.extractor.variant is not None:
            self.extractor.variant.apply(loaded)
        return loaded

    def differentiable(self, items: Items) -> Features:
        found = self._in_float32(items[0])
        units = found.pop("units", None)
        owners = None if units is None else torch.zeros(len(units), dtype=torch.int64)
        layers = {name: each[None] for name, each in found.items()}
        return Features(layers.pop("last"), layers, units, owners)

    def features(self, items: Items, name: str, /, *, cached: bool = True) -> Features:
        """A row's units are cached under its key and their places, as each key has one width."""
        digests, held = items.digests, dict[bytes, Tensor]()
        of_units = FeatureCache(cache_key(f"units/{self.key}")) if cached else None

        def rows(wanted: Positions) -> Iterator[tuple[Positions, Columns]]:
            with progress(f"Reading {name}", len(wanted)) as advance:
                for at, row in enumerate(wanted.tolist()):
                    found = self._finite(items, row)
                    if (units := found.pop("units", None)) is not None:
                        found["shape"] = torch.tensor(units.shape)
                        if of_units is None:
                            held[digests[row]] = units
                        elif len(units):  # at once, so that an interrupted pass resumes
                            of_units.add(_keys(digests, np.full(len(units), row)), {"units": units})
                    advance(1)
                    yield np.array([at]), {key: values[None] for key, values in found.items()}

        try:
            columns = gather(digests, rows, FeatureCache(self.key) if cached else None)
        finally:
            if of_units:
                of_units.flush()
        if (shapes := columns.pop("shape", None)) is None:
            return Features(columns.pop("last"), columns)
        owners = np.repeat(np.arange(len(shapes)), shapes[:, 0].numpy())

        def missing(wanted: Positions) -> Iterator[tuple[Positions, Columns]]:
            starts = np.flatnonzero(np.diff(owners[wanted])) + 1
            for part in np.split(np.arange(len(wanted)), starts):
                row = int(owners[wanted[part[0]]])
                if (found := held.get(digests[row])) is None:
                    found = self._finite(items, row)["units"]
                yield part, {"units": found[wanted[part] - owners.searchsorted(row)]}

        units = torch.empty(0, int(shapes[0, 1]))
        if len(owners):
            if of_units and not of_units.read_info():
                of_units.write_info(self.info, self.extractor.spec.model)
            units = gather(_keys(digests, owners), missing, of_units)["units"]
        return Features(columns.pop("last"), columns, units, torch.from_numpy(owners))

    @torch.no_grad()
    @without_tf32()
    def _finite(self, items: Items, row: int) -> Columns:
        item = items[row]
        (found,) = BackOff()(lambda _: self._in_float32(item), 1)
        if not all(each.isfinite().all() for each in found.values()):
            raise InputError(
                f"{items.where(row)}: the model's outputs are not finite. Try --dtype float32."
            )
        return {name: each.cpu() for name, each in found.items()}

    def _in_float32(self, item: Any) -> Columns:
        return {k: x.float() if x.is_floating_point() else x for k, x in self.read(item).items()}


def _keys(digests: Any, owners: Positions) -> Any:
    places = np.arange(len(owners)) - owners.searchsorted(owners)
    keys = digests[owners].view(np.uint8).reshape(-1, 16)
    keys[:, 12:] = places.astype(">u4")[:, None].view(np.uint8)
    return keys.view("S16")[:, 0]


def log_odds(log_probability: Tensor) -> Tensor:
    return log_probability - (-log_probability.clamp_max(-1e-6).expm1()).log()

"""The server's metrics: its traffic, and how its latest rows compare with the fit's."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily

from uqtool.data.inputs import Vectors
from uqtool.data.schema import InputSchema
from uqtool.decisions.policy import Rules
from uqtool.evaluation.batch import column_checks
from uqtool.heads.predictions import as_array
from uqtool.metrics import drift
from uqtool.predictor.predictor import Predictor, Run

WINDOW = 1000  # rows
FEWEST_ROWS = 30  # for drift


class Monitor:
    def __init__(self, schema: InputSchema, predictor: Predictor) -> None:
        self.schema, self.predictor, self._lock = schema, predictor, threading.Lock()
        self._latest: dict[str, deque[Any]] = {}
        self.registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "uqtool", "registry": self.registry}
        self.requests = Counter("requests", "Replies to /predict.", ["status"], **own)
        self.seconds = Histogram("request_seconds", "From a request to its reply.", **own)
        self.queue = Gauge("queued_requests", "Requests that are waiting or running.", **own)
        sizes = [2**power for power in range(10)]
        self._batches = Histogram("batch_rows", "The rows of each batch.", buckets=sizes, **own)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def record(self, runs: Sequence[tuple[Run, Rules]]) -> None:
        for run, rules in runs:
            self._batches.observe(len(run.batch.inputs))
            found = self._of_each_row(run, rules)
            with self._lock:
                for name, values in found.items():
                    self._latest.setdefault(name, deque(maxlen=WINDOW)).extend(values)

    def _of_each_row(self, run: Run, rules: Rules) -> dict[str, Any]:
        if rules.flagged is None:
            return {}
        flagged, scores = as_array(rules.flagged), run.scores[self.predictor.decisions.ood_score]
        found = {"flagged": flagged.tolist(), "score": scores.tolist()}
        if self.schema.is_tabular:
            found["cells"] = [each.copy() for each in run.batch.inputs.matrix]
        if (claims := self.predictor.task.claims(run.prediction, None)) is not None:
            sums = {"claims": np.ones(len(claims.row)), "confidence": claims.confidence}
            if rules.abstain_below is not None:
                sums["abstained"] = (claims.confidence < rules.abstain_below) | flagged[claims.row]
            found |= {k: np.bincount(claims.row, x, len(flagged)).tolist() for k, x in sums.items()}
        return found

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for name, meaning, value in self._figures():
            yield GaugeMetricFamily(f"uqtool_{name}", f"{meaning}, in the latest rows.", value)

    def _figures(self) -> Iterator[tuple[str, str, float]]:
        with self._lock:
            latest = {name: np.array(values) for name, values in self._latest.items()}
        if not latest:
            return
        yield "flagged_share", "The share flagged as out-of-distribution", latest["flagged"].mean()
        if claims := latest.get("claims", np.zeros(1)).sum():
            name = f"estimated_{self.predictor.task.estimated}"
            yield name, "The predictions' mean confidence", latest["confidence"].sum() / claims
            if "abstained" in latest:
                yield (
                    "abstained_share",
                    "The share abstained on",
                    latest["abstained"].sum() / claims,
                )
        reference, rows = self.predictor.reference, len(latest["score"])
        if reference is None or rows < FEWEST_ROWS:
            return
        usual = as_array(reference.score(self.predictor.decisions.ood_score))
        groups = None if reference.groups is None else as_array(reference.groups)
        checks = [{"scores": drift.score_check(usual, latest["score"], (groups, None))}]
        if "cells" in latest:
            checks.append(column_checks(reference, self.schema, Vectors(latest["cells"]), None))
        found = drift.largest([x for each in drift.of_all(checks, rows) for x in each.values()])
        yield "drift", "The largest share of rows that moved, in any one respect", found["value"]
        yield "drift_lower_bound", "Above 0 only if the drift is more than chance", found["low"]

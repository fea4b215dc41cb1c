"""The one thread that runs the model. Requests that wait for it together share a batch."""

import asyncio
import sys
import traceback
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from uqtool.data.inputs import Inputs, join
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.memory import explaining_full_memory
from uqtool.messages import recording
from uqtool.predictor.manifest import Manifest
from uqtool.predictor.output import as_table, json_text, spread
from uqtool.predictor.predictor import Predictor
from uqtool.server.monitor import Monitor
from uqtool.server.rows import MOST_ROWS, NAME, Refusal, RowReader

BATCH_ROWS = MOST_ROWS  # a batch takes no further request once it has so many

Reply = str | Refusal


class Job(NamedTuple):
    table: Table
    inputs: Inputs


class Worker:
    def __init__(self, manifest: Manifest, predictor: Predictor) -> None:
        self.manifest, self.predictor = manifest, predictor
        self.rows = RowReader(manifest.inputs, predictor.decisions.coverage_column)
        self.monitor = Monitor(manifest.inputs, predictor)
        self._waiting: deque[tuple[bytes, asyncio.Future[Reply]]] = deque()
        self._thread = ThreadPoolExecutor(1, "model")

    async def reply(self, body: bytes) -> Reply:
        self._waiting.append((body, future := asyncio.get_running_loop().create_future()))
        # Each request asks for a turn, and a turn finds nothing if an earlier one took it along.
        self._thread.submit(self._take_turn)
        return await future

    def _take_turn(self) -> None:
        replies: dict[asyncio.Future[Reply], Reply] = {}
        jobs: dict[asyncio.Future[Reply], Job] = {}
        # Whatever a reader says may quote an input, so nothing is shown or kept.
        with recording(quiet=True, silent=True), torch.no_grad():
            while self._waiting and sum(len(x.inputs) for x in jobs.values()) < BATCH_ROWS:
                body, future = self._waiting.popleft()
                try:
                    jobs[future] = self._read(body)
                except Exception as error:
                    replies[future] = self._refusal(error)
            if jobs:
                replies.update(zip(jobs, self._replies([*jobs.values()]), strict=True))
        if replies:
            next(iter(replies)).get_loop().call_soon_threadsafe(_deliver, replies)

    def _read(self, body: bytes) -> Job:
        """Each request is read alone, so that no other can change what its cells mean."""
        table = self.predictor.task.gathered(self.rows(body), self.manifest.inputs.columns)
        return Job(table, self.manifest.read_inputs(table))

    def _replies(self, jobs: list[Job]) -> list[Reply]:
        try:
            return [*self._predicted(jobs)]
        except Exception as error:
            if len(jobs) == 1:
                return [self._refusal(error)]
        return [*self._replies(jobs[: len(jobs) // 2]), *self._replies(jobs[len(jobs) // 2 :])]

    def _predicted(self, jobs: list[Job]) -> list[str]:
        tables, inputs = [x.table for x in jobs], join([x.inputs for x in jobs])
        with explaining_full_memory():
            runs = list(self.predictor.batches(inputs, NAME, cached=False, tables=tables))
        found = pa.concat_tables(as_table(self.predictor.columns(*each)) for each in runs)
        records, replies, start = found.to_pylist(), [], 0
        for table in tables:
            own = records[start : start + len(table)]
            if table.source is not None:
                numbered = found.slice(start, len(table)).add_column(
                    0, "row", [np.arange(len(own))]
                )
                own = spread(numbered, table, []).to_pylist()
            replies.append(json_text({"predictions": [{"row": n} | x for n, x in enumerate(own)]}))
            start += len(table)
        self.monitor.record(runs)
        return replies

    def _refusal(self, error: Exception) -> Refusal:
        if isinstance(error, Refusal):
            return error
        if isinstance(error, InputError):
            return self.rows.refusal(error)
        # The message could hold an input.
        trace = "".join(traceback.format_tb(error.__traceback__))
        print(f"A request failed with {type(error).__name__}:\n{trace}", file=sys.stderr)
        return Refusal(500, "The model failed on these rows. The server's log says where.")


def _deliver(replies: dict["asyncio.Future[Reply]", Reply]) -> None:
    for future, reply in replies.items():
        if not future.cancelled():
            future.set_result(reply)

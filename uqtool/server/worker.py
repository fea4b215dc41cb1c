"""The one thread that runs the model. Requests that wait for it together share a batch."""

import asyncio
import sys
import threading
import traceback
from collections import deque
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import torch

from uqtool.data.inputs import join
from uqtool.errors import InputError
from uqtool.memory import explaining_full_memory
from uqtool.messages import recording
from uqtool.predictor.manifest import Manifest
from uqtool.predictor.output import as_table, json_text, spread
from uqtool.predictor.predictor import Predictor
from uqtool.server.monitor import Monitor
from uqtool.server.rows import MOST_ROWS, NAME, Refusal, Request, RowReader

BATCH_ROWS = MOST_ROWS  # a batch takes no further request once it has so many
LONGEST_WAIT = 0.005  # seconds, for the rest of a batch

Reply = str | Refusal


class Worker:
    def __init__(self, manifest: Manifest, predictor: Predictor) -> None:
        self.manifest, self.predictor = manifest, predictor
        self.rows = RowReader(manifest.inputs, predictor.decisions.coverage_column)
        self.monitor = Monitor(manifest.inputs, predictor)
        self._waiting: deque[tuple[bytes, asyncio.Future[Reply]]] = deque()
        self._thread = ThreadPoolExecutor(1, "model")
        self._clients, self._are_all_here = 1, threading.Event()

    async def reply(self, body: bytes) -> Reply:
        self._waiting.append((body, future := asyncio.get_running_loop().create_future()))
        if len(self._waiting) >= self._clients:
            self._are_all_here.set()
        # Each request asks for a turn, and a turn finds nothing if an earlier one took it along.
        self._thread.submit(self._take_turn)
        return await future

    def _take_turn(self) -> None:
        # Clients that were just answered come back together. Without this wait, the first would
        # run alone, and the model would contend with the others' parsing for the interpreter.
        self._are_all_here.clear()
        if 0 < len(self._waiting) < self._clients:
            self._are_all_here.wait(LONGEST_WAIT)
        replies: dict[asyncio.Future[Reply], Reply] = {}
        requests: dict[asyncio.Future[Reply], Request] = {}
        rows = 0
        while self._waiting and rows < BATCH_ROWS:
            body, future = self._waiting.popleft()
            try:
                requests[future] = self.rows(body)
                rows += len(requests[future].rows)
            except Exception as error:
                replies[future] = self._refusal(error)
        if requests:
            # Whatever a reader says may quote an input, so nothing is shown or kept.
            with recording(quiet=True, silent=True), torch.no_grad():
                replies.update(zip(requests, self._replies([*requests.values()]), strict=True))
        if replies:
            self._clients = len(replies) + len(self._waiting)
            next(iter(replies)).get_loop().call_soon_threadsafe(_deliver, replies)

    def _replies(self, requests: list[Request]) -> list[Reply]:
        try:
            return [*self._predicted(requests)]
        except Exception as error:
            if len(requests) == 1:
                return [self._refusal(error)]
        half = len(requests) // 2
        return [*self._replies(requests[:half]), *self._replies(requests[half:])]

    def _predicted(self, requests: list[Request]) -> list[str]:
        by_form: dict[Hashable, list[int]] = {}
        for at, request in enumerate(requests):
            by_form.setdefault(request.form, []).append(at)
        gathered, columns = self.predictor.task.gathered, self.manifest.inputs.columns
        tables = [
            gathered(self.rows.table([requests[at] for at in each]), columns)
            for each in by_form.values()
        ]
        inputs = join([*map(self.manifest.read_inputs, tables)])
        with explaining_full_memory():
            runs = list(self.predictor.batches(inputs, NAME, cached=False, tables=tables))
        found = pa.concat_tables(as_table(self.predictor.columns(*each)) for each in runs)
        replies, start = [""] * len(requests), 0
        for table, members in zip(tables, by_form.values(), strict=True):
            own, start = found.slice(start, len(table)), start + len(table)
            if table.source is not None:
                own = spread(own.add_column(0, "row", [np.arange(len(own))]), table, [])
            records = iter(own.to_pylist())
            for at in members:
                rows = [{"row": n} | next(records) for n in range(len(requests[at].rows))]
                replies[at] = json_text({"predictions": rows})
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

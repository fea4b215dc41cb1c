"""A load test of `uqtool serve`, beside `predict` in the same run.

    UQTOOL_DATA=DATA python -m benchmarks.serving [CASE ...] [--requests 50000]

Requests have one row, and then 16. Every reply is held to `predict`'s answer. The clients share the
machine with the server, and speak plain HTTP so as to take little of it.
"""

import argparse
import asyncio
import base64
import json
import math
import os
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import uqtool
from benchmarks.promises import quiet_folder
from uqtool.data.sources import Reader

CASES: dict[str, dict[str, Any]] = {
    "text": {"model": "sentence-transformers/all-MiniLM-L6-v2", "data": "sst2", "max_rows": 300},
    "image": {"model": "timm/resnet18.a1_in1k", "data": "cifar10", "max_rows": 100},
    "table": {"data": "tables/credit"},
}
ROWS, CLIENTS, ROUNDS, OVERLOAD, SECONDS = 256, 16, 5, 10, 5
MOST_RATE = 1000  # requests a second, which the clients can send beside the server


class Load:
    def __init__(self, port: int, rows: list[Any], expected: list[float], size: int = 1) -> None:
        parts = [slice(start, start + size) for start in range(0, len(rows) - size + 1, size)]
        self.port, self.expected = port, [expected[each] for each in parts]
        bodies = [json.dumps({"rows": rows[each]}).encode() for each in parts]
        head = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
        self.requests = [head % len(body) + body for body in bodies]
        self.outcomes: Counter[str] = Counter()
        self.seconds: dict[str, list[float]] = {}

    async def call(self, connection: Any, number: int) -> None:
        (reader, writer), row, start = connection, number % len(self.requests), time.perf_counter()
        writer.write(self.requests[row])
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
        if (outcome := head[9:12].decode()) == "200":
            pairs = zip(json.loads(body)["predictions"], self.expected[row], strict=True)
            outcome = "right" if all(abs(x["confidence"] - y) < 1e-3 for x, y in pairs) else "wrong"
        self.outcomes[outcome] += 1
        self.seconds.setdefault(outcome, []).append(time.perf_counter() - start)

    def closed_loop(self, clients: int, requests: int) -> float:
        """Return the seconds for so many requests, each client waiting for its reply."""
        numbers, start = count(), time.perf_counter()

        async def client() -> None:
            connection = await asyncio.open_connection("127.0.0.1", self.port)
            while (number := next(numbers)) < requests:
                await self.call(connection, number)
            connection[1].close()

        async def every() -> None:
            await asyncio.gather(*(client() for _ in range(clients)))

        asyncio.run(every())
        return time.perf_counter() - start

    async def open_loop(self, rate: float) -> int:
        """Send at this rate whatever comes back, and return how many were sent."""
        idle: list[Any] = []

        async def send(number: int) -> None:
            connection = (
                idle.pop() if idle else await asyncio.open_connection("127.0.0.1", self.port)
            )
            await self.call(connection, number)
            idle.append(connection)

        start, tasks = time.perf_counter(), []
        for number in range(round(rate * SECONDS)):
            await asyncio.sleep(max(0, start + number / rate - time.perf_counter()))
            tasks.append(asyncio.create_task(send(number)))
        await asyncio.gather(*tasks, return_exceptions=True)
        for _, writer in idle:
            writer.close()
        return len(tasks)


@contextmanager
def serving(checkpoint: Path) -> Iterator[tuple[int, int]]:
    """Yield the server's port and its process."""
    command = [sys.executable, "-m", "uqtool", "serve", str(checkpoint), "--port", "0", "--quiet"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as run:
        try:
            assert run.stderr is not None
            line = next(each for each in run.stderr if "Serving" in each)
            yield int(re.findall(r":(\d+)\.", line)[0]), run.pid
        finally:
            run.terminate()


def megabytes(process: int) -> float:
    pages = int(Path(f"/proc/{process}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def timed(call: Any) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(name: str, requests: int) -> None:
    with quiet_folder() as out:
        report = uqtool.fit_head(out=out, quiet=True, **CASES[name])
        model, columns = uqtool.load(out), report["run"]["inputs"]["columns"]
        table = Reader().open(CASES[name]["data"]).scored_table()
        frame = table.arrow.select(columns).slice(0, ROWS).to_pandas()
        if name == "image":
            rows = [{"image": base64.b64encode(x["bytes"]).decode()} for x in frame[columns[0]]]
        else:
            rows = json.loads(frame.to_json(orient="records", double_precision=15))
        expected = model.predict(frame).confidence.tolist()
        with serving(out) as (port, process):
            load, larger = Load(port, rows, expected), Load(port, rows, expected, 16)
            load.closed_loop(CLIENTS, ROWS)
            rounds, repeats = [], 8 if name == "table" else 1  # a table's pass is too short to time
            parts = [frame[at : at + CLIENTS] for at in range(0, ROWS, CLIENTS)]
            for _ in range(ROUNDS):
                direct = timed(lambda: [model.predict(frame[at : at + 1]) for at in range(30)]) / 30
                rounds.append(
                    (
                        timed(lambda: [model.predict(frame) for _ in range(repeats)]) / repeats,
                        load.closed_loop(CLIENTS, repeats * ROWS) / repeats,
                        larger.closed_loop(CLIENTS, repeats * ROWS // 16) / repeats,
                        timed(lambda: [model.predict(each) for each in parts]),
                        load.closed_loop(1, 30) / 30 - direct,
                        direct,
                    )
                )
            medians = map(statistics.median, zip(*rounds, strict=True))
            whole, ones, sixteens, parted, extra, direct = medians
            print(f"{name}: predict takes {ROWS / whole:.0f} rows a second. At {CLIENTS} clients:")
            for size, seconds in ((1, ones), (16, sixteens)):
                print(f"  {size} a request: {ROWS / seconds:.0f}, or {whole / seconds:.2f}×")
            print(f"  1 a request, over predict on {CLIENTS} rows at a time: {parted / ones:.2f}×")
            print(f"  one row: {1000 * extra:+.1f} ms, on {1000 * direct:.1f}", flush=True)
            if requests:
                sizes = [
                    load.closed_loop(CLIENTS, requests // 5) and megabytes(process)
                    for _ in range(5)
                ]
                print(f"  MB after each fifth of {requests:,} requests:", *map(round, sizes))
            assert {*load.outcomes, *larger.outcomes} == {"right"}, load.outcomes + larger.outcomes
            rate = OVERLOAD * ROWS / min(ones, sixteens)
            load = Load(port, rows, expected, size := min(ROWS, math.ceil(rate / MOST_RATE)))
            lost = asyncio.run(load.open_loop(rate / size)) - load.outcomes.total()
            refusal = 1000 * statistics.median(load.seconds.get("503", [0]))
            print(f"  at {OVERLOAD} times that, {size} a request: {dict(load.outcomes)}")
            print(f"  {lost} lost, and a refusal takes {refusal:.1f} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--requests", type=int, default=50_000, help="over which memory is watched")
    options = parser.parse_args()
    for name in options.cases:
        measure(name, options.requests)


if __name__ == "__main__":
    main()

import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from tests.commands import samples
from uqtool.report.gates import flatten


def recipe(given, folder):
    """No count of rows here is even."""
    texts, pairs = ({"data": str(each), "max-rows": 41} for each in (given.texts, given.pairs))
    nvib = {"prior-rows": 9, "no-quantised": True}
    sets = {
        "tokens": (given.tagger, "tagged"),
        "answer": (given.gpt2, "graded"),
        "multi-label": (given.encoder, "texts"),
    }
    folder.mkdir()
    steps = [
        {
            "fit-head": {
                "model": str(model),
                "data": str(samples.write(getattr(samples, rows)(61), folder / f"{task}.csv")),
                "task": task,
                "out": task,
                **({"batch-size": 1} if model == given.encoder else {}),  # `head` shares its cache
                **({"answer-column": "reply"} if task == "answer" else {}),
            }
        }
        for task, (model, rows) in sets.items()
    ]
    # Other batches round otherwise, which the distances among a random model's features magnify.
    singly = texts | {"batch-size": 1}
    steps += [
        {"fit-head": {"model": str(given.encoder), **singly, "out": "head"}},
        {"predict": {"checkpoint": "head", **singly, "out": "head.parquet"}},
        {
            "nvib-regularise": {
                "model": str(given.bert),
                **texts,
                **nvib,
                "trials": 2,
                "out": "searched",
            }
        },
        {
            "nvib-regularise": {
                "model": str(given.t5),
                **pairs,
                **nvib,
                "tau-alpha": 0,
                "max-new-tokens": 4,
                "out": "writer",
            }
        },
        {
            "nvib-regularise": {
                "model": str(given.gpt2),
                **texts,
                "batch-size": 2,
                "no-quantised": True,
                "out": "tuned",
            }
        },
        {"predict": {"checkpoint": "writer", **pairs, "out": "writer.parquet"}},
    ]
    (folder / "r.yaml").write_text(json.dumps(steps))
    return folder


@pytest.mark.slow
def test_two_processes_give_what_one_does(cli, given, tmp_path, monkeypatch, no_page):
    one, two = recipe(given, tmp_path / "one"), recipe(given, tmp_path / "two")
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    environment = (
        os.environ | loopback | {"UQTOOL_CACHE": str(two / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    )
    done = subprocess.run(
        [*launcher, "-m", "uqtool", "run", "r.yaml"],
        cwd=two,
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    monkeypatch.chdir(one)
    monkeypatch.setenv("UQTOOL_CACHE", str(one / "cache"))
    cli("run", "r.yaml")

    assert done.stdout.count("Checkpoint: head") == 1
    for name in ("head.parquet", "writer.parquet"):
        pd.testing.assert_frame_equal(
            pd.read_parquet(one / name),
            pd.read_parquet(two / name),
            atol=1e-2 if "writer" in name else 1e-6,
        )
    for name in ("head", "searched", "writer", "tuned", "tokens", "answer", "multi-label"):
        first, second = (
            json.loads(Path(each, name, "report.json").read_text()) for each in (one, two)
        )
        values = [
            {key: f["value"] for key, f in flatten(each["models"]).items()}
            for each in (first, second)
        ]
        assert values[0] == pytest.approx(values[1], abs=2e-3)
        losses = [
            [t["loss"] for t in each["method"]["details"].get("search", {}).get("trials", [])]
            for each in (first, second)
        ]
        assert losses[0] == pytest.approx(losses[1], abs=1e-4)

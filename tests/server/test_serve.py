"""The server: its answers, its refusals, its batches and its metrics."""

import asyncio
import json
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

import uqtool
from tests.commands import samples
from tests.commands.samples import about
from tests.server.clients import client_of, encoded, service_of
from tests.tasks import proposals

ROW, TOKEN = {"a": 1.5, "b": 0, "c": -1, "site": "north"}, "sixteen-characters"
pytestmark = pytest.mark.usefixtures("cli", "no_page")


def post(client, *rows, **options):
    return client.post("/predict", json={"rows": list(rows)}, **options)


def records(frame):
    return json.loads(frame.drop(columns="path", errors="ignore").to_json(orient="records"))


def metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {each.name: each.value for family in families for each in family.samples}


def together(worker, bodies):
    """Return the replies to requests that all wait at once."""

    async def ask():
        worker._thread.submit(int).result()  # the spare turns of earlier requests
        worker._thread.submit((busy := threading.Event()).wait)
        waiting = [asyncio.create_task(worker.reply(each)) for each in bodies]
        await asyncio.sleep(0)
        busy.set()
        return await asyncio.wait_for(asyncio.gather(*waiting), 120)

    return asyncio.run(ask())


def test_awkward_images_are_read_as_predict_reads_them(fitted):
    pixels = np.random.default_rng(0).integers(256, size=(20, 30, 4), dtype=np.uint8)
    Image.fromarray(pixels).save("clear.png")
    Image.fromarray(pixels[..., 0].astype(np.uint16) * 257).save("deep.png")
    (turned := Image.Exif())[0x0112] = 6
    Image.fromarray(pixels[..., :3]).convert("CMYK").save("turned.jpg", exif=turned)
    paths = list(map(Path, ("clear.png", "deep.png", "turned.jpg")))
    rows = [{"image": f"data:image/png;base64,{encoded(each)}"} for each in paths]

    found = post(client_of(fitted("images")), *rows).json()["predictions"]

    assert found == about(records(uqtool.load(fitted("images")).predict(paths)), 1e-5)


def test_a_path_a_link_and_postscript_are_not_opened(fitted):
    Image.new("RGB", (9, 9)).save("mine.png")
    Image.new("RGB", (9, 9)).save("mine.eps")
    client, here = client_of(fitted("images")), Path("mine.png").resolve()

    for cell in ("mine.png", str(here), here.as_uri(), {"path": str(here)}, encoded("mine.eps")):
        reply = post(client, {"image": encoded(here)}, {"image": cell})
        (error,) = reply.json()["errors"]
        assert (reply.status_code, error["row"], error["field"]) == (422, 1, "image")


@pytest.mark.parametrize(
    ("row", "field"),
    [(ROW | {"b": "tall"}, "b"), (ROW | {"c": [1]}, "c"), ({"a": 1, "b": 2, "c": 3}, "site")],
)
def test_a_bad_row_is_named_with_its_field(fitted, row, field):
    reply = post(client_of(fitted("table")), ROW, row)

    assert reply.status_code == 422
    assert [(each["row"], each["field"]) for each in reply.json()["errors"]] == [(1, field)]


def test_a_request_as_other_clients_write_it_gets_the_same_reply(fitted):
    client = client_of(fitted("table"))
    body = json.dumps({"rows": [{name.upper(): cell for name, cell in ROW.items()}]})

    assert client.post("/predict", content=body.encode("utf-8-sig")).text == post(client, ROW).text
    assert post(client, {"a": 1, "b": 2, "c": 3, "Site": "x", "SITE": "y"}).status_code == 422
    assert post(client, ROW, headers={"Content-Encoding": "gzip"}).status_code == 415
    assert "Its type is none" in post(client, ROW | {"a": [1]}).text


def test_url_safe_base64_is_the_same_image(fitted, given):
    client, text = client_of(fitted("images")), encoded(min(given.noise.rglob("*.png")))
    other = text.translate(str.maketrans("+/", "-_", "="))

    assert (
        other != text and post(client, {"image": other}).text == post(client, {"image": text}).text
    )


def test_a_gap_is_predicted_and_flagged_even_alone(fitted):
    (found,) = post(client_of(fitted("table")), ROW | {"a": None}).json()["predictions"]

    assert found["is_ood"] and sum(found["probabilities"]) == pytest.approx(1)


def test_requests_past_a_limit_or_out_of_shape_are_refused(fitted):
    client = client_of(fitted("table"), max_request_mb=1)

    for body in (b"", b"\xff", b"[]", b'{"rows": []}', b'{"rows": {}}', b"[" * 5000):
        assert client.post("/predict", content=body).status_code == 400
    assert post(client, *[ROW] * 257).status_code == 413
    assert post(client, ROW | {"note": "x" * 10**6}).status_code == 413
    assert client.post("/predict", content=iter([b" " * 600_000] * 2)).status_code == 413
    assert post(client, *[ROW] * 256).status_code == 200


def test_requests_that_wait_share_a_batch_and_a_bad_one_fails_alone(fitted, given):
    worker, files = service_of(fitted("images")).worker, sorted(given.images.glob("red/*"))[:5]
    Path("cut.png").write_bytes(files[0].read_bytes()[:200])
    bodies = [json.dumps({"rows": [{"image": encoded(x)}]}).encode() for x in (*files, "cut.png")]

    good, (*mixed, bad) = (together(worker, each) for each in (bodies[:5], bodies))

    expected = [x | {"row": 0} for x in records(uqtool.load(fitted("images")).predict(files))]
    for replies in (good, mixed):
        assert [json.loads(x)["predictions"][0] for x in replies] == about(expected, 1e-4)
    assert (bad.status, bad.problems[0]["field"]) == (422, "image")
    counts = [
        worker.monitor.registry.get_sample_value("uqtool_batch_rows_bucket", {"le": each})
        for each in ("4.0", "8.0")
    ]
    assert counts[1] == counts[0] + 1  # the first five ran as one


def test_no_request_changes_what_the_cells_of_another_mean():
    rows = samples.table(300).assign(at=pd.date_range("2024-01-01", periods=300, freq="7h"))
    uqtool.fit_head(data=rows, hidden="none")
    cells = {
        "a": [2, 1.234, None, "1.234", "1,234", "1,5", "tall", True, 10**30],
        "site": ["North ", "east", "1,5", 1, 1.5, None],
        "at": ["2024-03-02", "2024-03-02 10:00Z", "3/2/2024 10:00", "13/2/2024 10:00", None],
    }
    row = ROW | {"at": "2024-03-01 10:00"}
    rows = [row | {name: cell} for name, some in cells.items() for cell in some]
    requests = [*([each] for each in rows), rows[:3], rows[:3][::-1]]
    worker = service_of("uq-checkpoint").worker

    def answers(some):
        found = together(worker, [json.dumps({"rows": each}).encode() for each in some])
        return [json.loads(x) if isinstance(x, str) else x.problems for x in found]

    alone = [answers([each])[0] for each in requests]
    good = [at for at, each in enumerate(alone) if "predictions" in each]

    assert 12 < len(good) < len(alone) and answers(requests) == about(alone, 1e-6)
    assert answers([requests[at] for at in good]) == about([alone[at] for at in good], 1e-6)


def test_a_full_queue_refuses_at_once_and_loses_nothing(fitted):
    service = service_of(fitted("table"), max_queue=2)
    service.worker._thread.submit((busy := threading.Event()).wait, 30)

    with TestClient(service.app(), "http://localhost") as client, ThreadPoolExecutor() as pool:
        taken = [pool.submit(post, client, ROW) for _ in range(2)]
        while service.queued < 2:
            time.sleep(0.001)
        refused = post(client, ROW)
        busy.set()
        assert [each.result().status_code for each in taken] == [200, 200]

    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")


def test_a_failure_is_logged_without_its_input(fitted, monkeypatch, capsys):
    service = service_of(fitted("texts"))

    def fail(inputs, *_, **__):
        raise KeyError(inputs[0])

    monkeypatch.setattr(service.worker.predictor.members["fitted"].source, "features", fail)

    reply = post(TestClient(service.app(), "http://localhost"), {"text": "zanzibar"})

    log = capsys.readouterr().err
    assert reply.status_code == 500 and "KeyError" in log and "zanzibar" not in log + reply.text


def test_other_addresses_need_a_token(cli, fitted):
    assert "UQTOOL_TOKEN" in cli("serve", fitted("table"), "--host", "0.0.0.0", code=2).err
    client = client_of(fitted("table"), TOKEN)

    for header in ("", f"Bearer {TOKEN}x", f"Basic {TOKEN}"):
        assert post(client, ROW, headers={"Authorization": header}).status_code == 401
    assert [client.get(x).status_code for x in ("/metrics", "/health")] == [401, 200]
    assert post(client, ROW, headers={"Authorization": f"Bearer {TOKEN}"}).status_code == 200
    assert post(client_of(fitted("table")), ROW, headers={"Host": "page.test"}).status_code == 403


def test_the_metrics_follow_the_rows_and_drift_is_evaluates():
    uqtool.fit_head(data=samples.table(600), hidden="none", target_error=0.1)
    client, rows = client_of("uq-checkpoint"), samples.table(200, 1).drop(columns="label")

    found = post(client, *records(rows)).json()["predictions"]
    before = metrics(client)
    post(client, *records(rows.assign(b=rows.b + 4)))

    for name, column in (("flagged_share", "is_ood"), ("abstained_share", "abstain")):
        assert before[f"uqtool_{name}"] == pytest.approx(np.mean([x[column] for x in found]))
    assert before["uqtool_estimated_accuracy"] == pytest.approx(0.83, abs=0.05)
    assert before["uqtool_drift"] == pytest.approx(
        samples.values(uqtool.evaluate(data=rows))["drift"]
    )
    assert before["uqtool_drift_lower_bound"] == 0 < metrics(client)["uqtool_drift_lower_bound"]


def test_the_schema_names_the_fields(fitted):
    found = client_of(fitted("images")).get("/openapi.json").json()["paths"]["/predict"]["post"]

    body = found["requestBody"]["content"]["application/json"]["schema"]
    assert body["properties"]["rows"]["items"]["required"] == ["image"]


def test_a_querys_scattered_pairs_are_ranked_together():
    lists = proposals.candidates(60)
    pairs = lists.explode(["passages", "labels"]).sample(frac=1, random_state=0)
    uqtool.fit_head(proposals.reranker(), samples.write(pairs, "pairs.csv"))
    some = pairs[pairs.index < 3].drop(columns="labels")

    found = post(client_of("uq-checkpoint"), *records(some)).json()["predictions"]

    assert found == about(records(uqtool.load().predict(some)), 1e-5) and len(found) == 18


@pytest.mark.slow
def test_on_sigterm_it_finishes_what_it_took_and_has_logged_no_input(fitted):
    command = [sys.executable, "-m", "uqtool", "serve", fitted("table"), "--port", "0"]
    body = json.dumps({"rows": [ROW | {"site": "zanzibar"}]}).encode()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(x for x in server.stderr if "Serving" in x).split()[2].rstrip(".")
            slow, other = (HTTPConnection(address.removeprefix("http://")) for _ in range(2))
            slow.request("POST", "/predict", body[:9], {"Content-Length": len(body)})
            while "queued_requests 1" not in (
                other.request("GET", "/metrics") or other.getresponse().read().decode()
            ):
                time.sleep(0.01)

            server.send_signal(signal.SIGTERM)
            time.sleep(0.5)
            slow.send(body[9:])

            assert len(json.load(slow.getresponse())["predictions"]) == 1
            assert server.wait(30) == 0 and "zanzibar" not in server.stderr.read()
        finally:
            server.kill()

import io
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from tests.data.mock_hub import MockHub


def parquet(labels, names):
    features = {
        "text": {"_type": "Value", "dtype": "string"},
        "label": {"_type": "ClassLabel", "names": names},
    }
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    rows = pa.table({"text": ["words"] * len(labels), "label": labels}, metadata=metadata)
    pq.write_table(rows, buffer := io.BytesIO())
    return buffer.getvalue()


def repository(names, **configurations):
    files, info = {}, []
    for configuration, splits in configurations.items():
        paths = [{"split": split, "path": f"{configuration}/{split}-*"} for split in splits]
        info.append({"config_name": configuration, "data_files": paths})
        for split, labels in splits.items():
            files[f"{configuration}/{split}-00000-of-00001.parquet"] = parquet(labels, names)
    return {"README.md": f"---\n{yaml.safe_dump({'configs': info})}---\n".encode(), **files}


REPOSITORIES = {
    "someone/reviews": repository(["neg", "pos"], default={"train": [0, 1], "dev": [1, -1]}),
    "someone/large": repository(["a", "b"], default={"train": [0], "valid": [1, 1]}),
    "someone/tasks": repository(["no", "yes"], irony={"test": [0]}, hate={"test": [1]}),
    "clinc/clinc_oos": repository(
        ["alarm", "oos", "weather"],
        small={"test": [0]},
        plus={"train": [0, 1, 2], "test": [2, 1, 1]},
    ),
    "ufldl-stanford/svhn": repository(
        ["0", "1"], cropped_digits={"train": [0], "test": [1, 0], "extra": [1]}
    ),
}
WHILE_UP = [
    "someone/reviews",
    "someone/tasks/hate",
    "someone/tasks",
    "someone/misspelt",
    "someone/large:validation",
    "someone/large:nine",
    "someone/busy",
    "someone/down",
    "clinc150",
    "svhn:test",
]
WHILE_DOWN = [
    "svhn:train",
    "cifar10",
    "someone/other",
    "svhn:test",
    "clinc150",
    "someone/large:validation",
]


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """What each source gives while the Hub is up, and then once its port is closed."""
    hub = MockHub(REPOSITORIES)
    threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
    home = tmp_path_factory.mktemp("hub")
    environment = {
        **{k: v for k, v in os.environ.items() if not k.startswith(("HF_", "UQTOOL_"))},
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(home),
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "NO_PROXY": "127.0.0.1",
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "UQTOOL_CACHE": str(home),
    }
    command = [sys.executable, "-m", "tests.data.mock_hub"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with hub, subprocess.Popen(command, cwd=home, env=environment, **pipes) as reader:

        def ask(name):
            print(name, file=reader.stdin, flush=True)
            return json.loads(reader.stdout.readline())

        up = {name: ask(name)[0] for name in WHILE_UP}
        hub.shutdown()
        hub.server_close()
        return {"up": up, "down": {name: ask(name) for name in WHILE_DOWN}, "files": hub.downloads}


def test_an_id_gives_its_splits_with_class_names(answers):
    assert answers["up"]["someone/reviews"] == {
        "train": ["neg", "pos"],
        "validation": ["pos", None],
    }


def test_a_configuration_follows_the_id(answers):
    assert answers["up"]["someone/tasks/hate"] == {"test": ["yes"]}
    assert "owner/name/configuration" in answers["up"]["someone/tasks"]
    assert "irony" in answers["up"]["someone/tasks"]


def test_only_the_named_split_is_fetched(answers):
    assert answers["up"]["someone/large:validation"] == {"validation": ["b", "b"]}
    assert not [each for each in answers["files"] if "large/default/train" in each]
    assert "Its splits are train, valid" in answers["up"]["someone/large:nine"]


def test_a_hub_that_refuses_is_not_blamed_on_the_name(answers):
    assert "limits your requests" in answers["up"]["someone/busy"]
    assert "failing (503)" in answers["up"]["someone/down"]


def test_an_unknown_id_is_named(answers):
    assert "Hub data set someone/misspelt could not be loaded" in answers["up"]["someone/misspelt"]


def test_out_of_scope_intents_become_a_split_of_their_own(answers):
    expected = {"train": ["alarm", "weather"], "test": ["weather"], "oos": ["oos", "oos"]}
    assert answers["up"]["clinc150"] == expected


def test_svhn_downloads_only_the_split_that_is_read(answers):
    assert answers["up"]["svhn:test"] == {"test": ["1", "0"]}
    [file] = [each for each in answers["files"] if "svhn" in each]
    assert "/test-" in file


@pytest.mark.parametrize(
    ("name", "fix"),
    [
        ("svhn:train", "Put its files in $UQTOOL_DATA/svhn/"),
        ("cifar10", "Put its files in $UQTOOL_DATA/cifar10/"),
        ("someone/other", "the Hub can be reached"),
    ],
)
def test_an_unreachable_hub_fails_at_the_first_attempt_with_the_fix(answers, name, fix):
    message, connections = answers["down"][name]
    assert fix in message
    assert connections == 1


@pytest.mark.parametrize("name", ["svhn:test", "clinc150", "someone/large:validation"])
def test_what_was_downloaded_loads_without_the_hub(answers, name):
    assert answers["down"][name] == [answers["up"][name], 1]

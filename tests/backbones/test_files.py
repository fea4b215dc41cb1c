"""What a model's folder must hold, and what is never run or unpickled unasked."""

import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file

from tests.backbones import tiny
from tests.backbones.tiny import TEXTS, assert_same
from uqtool.backbones.extractor import pinned
from uqtool.backbones.loading.entry import choose_device
from uqtool.backbones.loading.locate import canonical_name
from uqtool.backbones.spec import BackboneSpec, Runtime
from uqtool.errors import InputError
from uqtool.messages import recording
from uqtool.options.groups import ModelOptions
from uqtool.predictor.stored import open_backbone

CODE = """
import pathlib
import transformers

pathlib.Path({marker!r}).touch()


class HomeConfig(transformers.BertConfig):
    model_type = "home"


class HomeClassifier(transformers.BertForSequenceClassification):
    config_class = HomeConfig
"""


def save_with_code(folder, model_type):
    network, marker = tiny.save(folder, "bert"), folder.parent / "ran"
    (folder / "home.py").write_text(CODE.format(marker=str(marker)))
    classes = {
        "AutoConfig": "home.HomeConfig",
        "AutoModelForSequenceClassification": "home.HomeClassifier",
    }
    tiny.edit_json(folder / "config.json", model_type=model_type, auto_map=classes)
    return network, marker


def test_a_checkpoints_code_runs_only_when_trusted(folder, monkeypatch, tmp_path):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    network, marker = save_with_code(folder, "home")

    with pytest.raises(InputError, match="--trust-remote-code"):
        tiny.features(tiny.extractor(folder), TEXTS)
    assert not marker.exists()

    trusted = tiny.extractor(folder, Runtime(trust_remote_code=True))
    assert_same(tiny.logits(trusted, TEXTS), tiny.logits_alone(network))
    assert marker.exists()


def test_code_that_is_passed_over_for_a_known_architecture_is_mentioned(folder):
    _, marker = save_with_code(folder, "bert")
    assert "--trust-remote-code" in tiny.extractor(folder).info.warnings[0]
    assert not marker.exists()


def test_pickled_weights_load_only_when_allowed(folder):
    network = tiny.save(folder, "bert")
    torch.save(network.state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()

    with pytest.raises(InputError, match="--allow-pickle"):
        tiny.extractor(folder)
    allowed = tiny.extractor(folder, Runtime(allow_pickle=True))
    assert_same(tiny.logits(allowed, TEXTS), tiny.logits_alone(network))


def test_a_pickle_beside_safetensors_is_not_opened(folder):
    network = tiny.save(folder, "bert")
    (folder / "pytorch_model.bin").write_bytes(b"no pickle")
    assert_same(tiny.logits(tiny.extractor(folder), TEXTS), tiny.logits_alone(network))


def test_safetensors_under_another_name_do_not_let_a_pickle_through(folder):
    tiny.save_timm(folder)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").rename(folder / "model-old.safetensors")
    with pytest.raises(InputError, match="--allow-pickle"):
        tiny.extractor(folder)


def test_sharded_weights_load(folder):
    network = tiny.save(folder, "bert")
    (folder / "model.safetensors").unlink()
    network.save_pretrained(folder, max_shard_size="4KB")
    model = tiny.extractor(folder)

    assert_same(tiny.logits(model, TEXTS), tiny.logits_alone(network))
    assert len(model.located.weights) > 1


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "not valid JSON"),
        (lambda folder: (folder / "config.json").write_text("[1]"), "no JSON object"),
        (lambda folder: (folder / "model.safetensors").unlink(), "lacks weights"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "damaged"),
        (lambda folder: [f.unlink() for f in folder.glob("tokenizer*")], "neither a tokenizer"),
        (lambda folder: tiny.edit_json(folder / "config.json", model_type="new"), "not be loaded"),
        (lambda folder: tiny.edit_json(folder / "config.json", transformers_weights="a"), "keeps"),
        (shutil.rmtree, "is gone"),
    ],
)
def test_a_damaged_folder_is_explained(folder, damage, message):
    tiny.save(folder, "bert")
    damage(folder)
    with pytest.raises(InputError, match=message):
        tiny.features(tiny.extractor(folder), TEXTS)


def test_a_model_that_changed_after_it_was_pinned_is_refused(folder):
    network = tiny.save(folder, "bert")
    spec = tiny.extractor(folder).spec
    assert pinned(spec, Runtime())[0] == spec

    tiny.edit_json(folder / "tokenizer_config.json", model_max_length=8)
    with pytest.raises(InputError, match=r"tokenizer files of .* have changed"):
        pinned(spec, Runtime())
    network.classifier.bias += 1
    network.save_pretrained(folder)
    with pytest.raises(InputError, match=r"weights of .* have changed"):
        pinned(spec, Runtime())


@pytest.fixture
def mirror(folder, tmp_path, monkeypatch):
    """A Hub that serves files and no listing by commit. It notes each revision asked for."""
    tiny.save(folder, "bert")
    (folder / "model.onnx").touch()
    snapshot = tmp_path / "hub/models--team--model/snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    state = SimpleNamespace(snapshot=snapshot, asked=[], is_up=True)

    def describe(model, revision, timeout=None):
        state.asked.append(revision)
        if not state.is_up:
            raise ConnectionError("no route")
        return SimpleNamespace(
            sha=snapshot.name,
            siblings=[SimpleNamespace(rfilename=f.name) for f in folder.iterdir()],
        )

    def fetch(model, name, revision):
        return shutil.copy(folder / name, snapshot)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "model_info", describe)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fetch)
    return state


def test_a_pinned_hub_model_is_fetched_only_if_files_are_absent(mirror):
    spec, _ = pinned(BackboneSpec(model="team/model"), Runtime())

    assert pinned(spec, Runtime())[0] == spec
    assert mirror.asked == [None] and not (mirror.snapshot / "model.onnx").exists()
    (mirror.snapshot / "tokenizer_config.json").unlink()
    assert pinned(spec, Runtime())[0] == spec
    assert mirror.asked == [None, "a" * 40]


def withhold(monkeypatch, file, status):
    file.write_text("{}")
    fetch = huggingface_hub.hf_hub_download

    def fetch_most(model, name, revision):
        if name != file.name:
            return fetch(model, name, revision)
        response = SimpleNamespace(status_code=status, headers={}, request=None)
        cause = huggingface_hub.errors.HfHubHTTPError("refused", response=response)
        raise huggingface_hub.errors.LocalEntryNotFoundError("no such file") from cause

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fetch_most)


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        ("modules.json", 404, "lists modules.json"),
        ("tokenizer_config.json", 404, "lists tokenizer_config.json"),
        ("data_config.json", 503, "Try again later"),
    ],
)
def test_a_model_is_refused_without_a_listed_file_also_once_the_hub_is_down(
    mirror, folder, monkeypatch, name, status, message
):
    withhold(monkeypatch, folder / name, status)
    spec = BackboneSpec(model="team/model", revision="a" * 40)

    with pytest.raises(InputError, match=message):
        pinned(spec, Runtime())
    mirror.is_up = False
    with pytest.raises(InputError, match="lacks weights"):
        pinned(spec, Runtime())


def test_a_listed_file_that_nothing_reads_is_not_missed(mirror, folder, monkeypatch):
    withhold(monkeypatch, folder / "data_config.json", 404)

    with recording(True) as said:
        _, located = pinned(BackboneSpec(model="team/model"), Runtime())

    assert located.weights and not said.notes


def test_a_hub_that_never_answers_does_not_hold_up_a_cached_model(mirror, monkeypatch):
    wanted = BackboneSpec(model="team/model", revision="a" * 40)
    expected, _ = pinned(wanted, Runtime())
    monkeypatch.setattr("uqtool.backbones.loading.hub.CACHED_SECONDS", 0.2, raising=False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)

    with ThreadPoolExecutor(1) as pool, socket.create_server(("127.0.0.1", 0)) as silent:
        api = huggingface_hub.HfApi(f"http://127.0.0.1:{silent.getsockname()[1]}", token=False)
        monkeypatch.setattr(huggingface_hub, "model_info", api.model_info)
        found, _ = pool.submit(pinned, wanted, Runtime()).result(timeout=5)

    assert found == expected


def test_a_cached_commit_needs_no_request_but_the_listing(mirror, monkeypatch):
    expected, _ = pinned(BackboneSpec(model="team/model"), Runtime())
    (refs := mirror.snapshot.parents[1] / "refs").mkdir()
    (refs / "main").write_text(mirror.snapshot.name)
    asked = []  # the client serves a commit's files from the cache, but asks about a branch's
    monkeypatch.setattr(
        huggingface_hub,
        "hf_hub_download",
        lambda _, name, revision: asked.append(revision) or mirror.snapshot / name,
    )

    assert pinned(BackboneSpec(model="team/model"), Runtime())[0] == expected
    assert set(asked) == {mirror.snapshot.name}


def test_an_adapters_base_stays_at_the_revision_that_was_asked_for(mirror, tmp_path):
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text('{"base_model_name_or_path": "team/model"}')
    (adapter / "adapter_model.safetensors").touch()

    spec = open_backbone(str(adapter), ModelOptions(revision="v1"), Runtime()).spec
    pinned(spec, Runtime())

    assert mirror.asked == ["v1", "a" * 40] and spec.base_revision == "a" * 40


@pytest.mark.parametrize(
    ("kind", "status", "fix"),
    [
        ("GatedRepoError", 403, "accept its terms"),
        ("RevisionNotFoundError", 404, "--revision"),
        ("HfHubHTTPError", 429, "limits your requests"),
        ("HfHubHTTPError", 503, "Try again later"),
        ("RepositoryNotFoundError", 404, "Check the name"),
    ],
)
def test_each_refusal_of_the_hub_has_its_own_fix(mirror, monkeypatch, kind, status, fix):
    def refuse(*_, **__):
        response = SimpleNamespace(status_code=status, headers={}, request=None)
        raise getattr(huggingface_hub.errors, kind)("Client Error.\n\nThe cause", response=response)

    monkeypatch.setattr(huggingface_hub, "model_info", refuse)

    with pytest.raises(InputError, match=f"The cause.*{fix}"):
        pinned(BackboneSpec(model="team/other"), Runtime())


def test_an_earlier_download_serves_when_the_hub_is_down(mirror):
    wanted = BackboneSpec(model="team/model", revision="a" * 40)
    spec, _ = pinned(wanted, Runtime())
    mirror.is_up = False

    assert pinned(wanted, Runtime())[0] == spec
    with pytest.raises(InputError, match="no route"):
        pinned(BackboneSpec(model="team/other"), Runtime())


def test_names_become_folders_or_hub_ids(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    (tmp_path / "weights.pth").touch()

    assert canonical_name("mine") == str((tmp_path / "mine").resolve())
    assert canonical_name("resnet18.a1_in1k") == "timm/resnet18.a1_in1k"
    assert canonical_name("hf-hub:timm/resnet18.a1_in1k") == "timm/resnet18.a1_in1k"
    for name, message in [
        ("weights.pth", "--weights"),
        ("./yours", "no folder"),
        ("resnet18.x", "timm has no"),
    ]:
        with pytest.raises(InputError, match=message):
            canonical_name(name)


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "cuda:first"])
def test_a_device_that_is_absent_is_refused(device):
    with pytest.raises(InputError, match="not available"):
        choose_device(device)

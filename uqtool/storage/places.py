"""Where the name of some data or of a model leads. Nothing here imports a heavy library."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uqtool.errors import InputError
from uqtool.options.values import DATA_OPTIONS, Several
from uqtool.storage.writing import is_output_folder

CONLL = (".conll", ".conllu", ".iob", ".iob2", ".bio", ".bioes", ".iobes", ".bilou", ".bmes")
DELIMITED = (".csv", ".tsv", ".tab", *CONLL)
RECORDS = (".jsonl", ".ndjson", ".json")
ARRAYS = (".npy", ".npz", ".safetensors")
TABLE_SUFFIXES = (".parquet", ".xlsx", *DELIMITED, *RECORDS, *ARRAYS)
NAMED = re.compile(r"\s*([^=/\\]+?)\s*=\s*(.+)")  # NAME=DATA
WITH_SPLIT = re.compile(r"(.+):([^/\\]+)")
INPUT_OPTIONS = (
    *DATA_OPTIONS,
    *("labels", "classes", "ood", "shift"),
    *("model", "checkpoint", "weights", "baseline"),
)


@dataclass(frozen=True)
class HubDataset:
    id: str
    configuration: str | None = None
    ood_label: str | None = None  # its rows become a split of that name
    split_file: str | None = None  # to fetch train and test singly, where the rest is huge


SHORT_NAMES = {
    "cifar10": HubDataset("uoft-cs/cifar10"),
    "cifar100": HubDataset("uoft-cs/cifar100"),
    "svhn": HubDataset(
        "ufldl-stanford/svhn", split_file="cropped_digits/{}-00000-of-00001.parquet"
    ),
    "clinc150": HubDataset("clinc/clinc_oos", "plus", ood_label="oos"),
    "sst2": HubDataset("stanfordnlp/sst2"),
    "tweeteval": HubDataset("cardiffnlp/tweet_eval", "sentiment"),
    "cnn_dailymail": HubDataset("abisee/cnn_dailymail", "3.0.0"),
    "xsum": HubDataset("EdinburghNLP/xsum"),
    "dialogsum": HubDataset("knkarthick/dialogsum"),
    "multi30k": HubDataset("bentrevett/multi30k"),
    "xquad": HubDataset("google/xquad", "xquad.en"),
    "arc_easy": HubDataset("allenai/ai2_arc", "ARC-Easy"),
    "go_emotions": HubDataset("google-research-datasets/go_emotions", "simplified"),
}


def local_path(place: str) -> Path:
    return Path(place).expanduser() if re.match(r"~($|[/\\])", place) else Path(place)


def without_split(place: str) -> tuple[str, str | None]:
    named = WITH_SPLIT.fullmatch(place)
    return (named[1], named[2]) if named and not local_path(place).exists() else (place, None)


def find_data(place: str) -> Path | None:
    """Return the file or the folder, or None for data that is built in or on the Hub."""
    path = local_path(place)
    # A checkpoint or report that was named after its data must not hide the data.
    is_output = is_output_folder(path)
    if place and path.exists() and not is_output:
        return path
    shared = Path(os.environ.get("UQTOOL_DATA", ""), place)
    if place and os.environ.get("UQTOOL_DATA") and shared.exists():
        return shared
    if place == "digits" or place in SHORT_NAMES or _could_be_hub_id(place):
        return None
    if is_output:
        raise InputError(f"{place} is a checkpoint or a report. Give the data's path.")
    raise InputError(
        f"There is no data at {place!r}. Give a file, a folder, a Hub id (owner/name) or one of: "
        f"digits, {', '.join(SHORT_NAMES)}."
    )


def without_name(entry: str) -> tuple[str | None, str]:
    """Part NAME=DATA, unless a file is called so."""
    named = None if Path(entry).exists() else NAMED.fullmatch(entry)
    return (named[1], named[2]) if named else (None, entry)


def input_paths(options: object) -> Iterator[tuple[str, Path]]:
    """Yield each file or folder that a command reads, with the option that names it."""
    for name in INPUT_OPTIONS:
        for path in paths_in(getattr(options, name, None)):
            yield name, path


def paths_in(given: Any) -> Iterator[Path]:
    if isinstance(given, Mapping):
        given = list(given.values())
    if isinstance(given, list | Several):
        for each in given[:1000]:  # a longer list holds rows
            yield from paths_in(each) if isinstance(each, str | os.PathLike | Mapping) else ()
    elif isinstance(given, str | os.PathLike) and (place := os.fspath(given)):
        forms = [place, *([named[2]] if (named := NAMED.fullmatch(place)) else [])]
        forms += [split[1] for each in forms if (split := WITH_SPLIT.fullmatch(each))]
        roots = dict.fromkeys(["", os.environ.get("UQTOOL_DATA", "")])
        paths = (Path(root, local_path(form)) for form in forms for root in roots)
        yield from filter(os.path.exists, paths)  # which, unlike `Path.exists`, never raises


def _could_be_hub_id(place: str) -> bool:
    path = Path(place)
    shaped = re.fullmatch(r"\w[\w.-]*(/[\w.-]+){1,2}", place)
    is_local = path.suffix.lower() in TABLE_SUFFIXES or (shaped and Path(path.parts[0]).exists())
    return bool(shaped) and not is_local


def find_model(model: str) -> Path | str:
    """Return a model's folder, or else its name on the Hub or in timm."""
    if (path := Path(model).expanduser()).is_dir():
        return path
    if path.is_file():
        raise InputError(
            f"{model} is a file. Give the model's folder; for a file of timm weights, give the "
            f"architecture as MODEL and add --weights {model}."
        )
    model = re.sub(r"^hf[-_]hub:", "", model)
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise InputError(f"There is no folder {model}. Give a folder, a Hub id or a timm name.")
    return model

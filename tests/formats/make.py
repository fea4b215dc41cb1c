"""Adds the current format's missing fixtures: python -m tests.formats.make

A fixture that was released is never made again, since later releases must open it as it is.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import uqtool
from tests.backbones import tiny
from tests.commands import samples, scripted
from tests.tasks import proposals
from uqtool.storage import checkpoint

FOLDER = Path(__file__).parent / str(checkpoint.FORMAT)
LINEAR, BRIEF = {"hidden": "none"}, {"hidden_units": 8, "max_steps": 40}
SAMPLED = {"head": "diffusion", "weight_samples": 8, "max_steps": 20}
TAUS = {"tau_alpha": -1, "tau_sigma": 0.5, "no_quantised": True}
CASES = {  # the model, the rows, and the options
    "vbll": (None, "table", LINEAR | {"target_error": 0.4}),
    "vbll-random": (None, "table", {"hidden": "random", **BRIEF}),
    "vbll-variational": (None, "table", {"hidden": "variational", **BRIEF}),
    "vbll-generative": (None, "table", {"head": "vbll-generative"}),
    "vc": (None, "table", {"head": "vc", **BRIEF}),
    "diffusion": (None, "table", SAMPLED),
    "laplace": (None, "table", {"head": "laplace"}),
    "vbll-grouped": (None, "patients", LINEAR | {"folds": 3, "target_error": 0.4}),
    "vbll-reference": (None, "table", LINEAR | {"target_error": 0.4, "coverage_by": "site"}),
    "vbll-gaps": (None, "gaps", LINEAR),
    "calibrator": (None, "logs", {"probability_column": "p_ant", "target_recall": 0.8}),
    "regression": (None, "numbers", LINEAR | {"label_column": ["cost", "target"]}),
    "regression-student": (None, "numbers", LINEAR | {"noise": "student-t"}),
    "regression-random": (None, "numbers", {"hidden": "random", **BRIEF}),
    "regression-trained": (None, "numbers", {"hidden": "trained", **BRIEF}),
    "regression-variational": (None, "numbers", {"hidden": "variational", **BRIEF}),
    "regression-diffusion": (None, "numbers", SAMPLED),
    "regression-laplace": (None, "numbers", {"head": "laplace"}),
    "regression-amounts": (None, "amounts", LINEAR),
    "image": ("vit", "images", {}),
    "image-depths": ("resnet", "corners", {"no_own_head": True}),
    "text-depths": ("bert", "texts", {}),
    "answer": ("t5", "graded", {"answer_column": "reply", "target_error": 0.3}),
    "answer-generated": ("t5", "questions", {"max_new_tokens": 3}),
    "tokens": ("bert", "tagged", {"target_error": 0.3}),
    "multi-label": (None, "label_sets", {}),
    "multi-label-depths": ("bert", "topics", {}),
    "text-centroids": ("bert", "texts", {"target_error": 0.4}),
    "tokens-converted": ("io-tagger", "tagged", {"target_error": 0.4}),
    "multi-label-abstaining": (None, "label_sets", {"target_error": 0.4, "coverage_by": "class"}),
    "image-second-head": ("resnet", "many_corners", {"no_own_head": True}),
    "voted": (
        None,
        "clustered",
        LINEAR | {"unlabelled": samples.clustered().drop(columns="label")},
    ),
    "trees": (None, "steps", {"max_steps": 10}),
    "trees-regression": (None, "visits", BRIEF),
    "trees-updated": (None, "visits", BRIEF),
    "ranking": ("reranker", "candidates", {}),
    "transcription": ("recogniser", "clips", {"target_error": 0.4}),
    "detection": ("detector", "scenes", {"box_format": "xywh", "target_error": 0.4}),
    "answer-spans": ("extractor", "passages", {}),
    "answer-logprobs": (None, "replies", {"logprobs_column": "logprobs"}),
    "nvib-classifier": ("bert", "texts", TAUS),
    "nvib-writer": ("t5", "pairs", TAUS | {"max_new_tokens": 6}),
    "nvib-tuned": ("t5", "pairs", {"max_new_tokens": 6, "no_quantised": True}),
}


def rows(name):
    if name == "images":
        return {"image": tiny.images(60), "label": list(samples.COLOURS) * 20}
    if name.endswith("corners"):
        return samples.corners(42 if name == "corners" else 210)
    if name == "pairs":
        return samples.texts(60).assign(summary=lambda r: r.text.str[:16]).drop(columns="label")
    if name == "amounts":
        numbers = samples.numbers(120)
        return numbers.assign(target=np.exp(numbers.target) * (numbers.cost > 0)).drop(
            columns="cost"
        )
    if name == "topics":
        return samples.texts().assign(
            label=lambda rows: [sorted({*x.split()[1:3]}) for x in rows.text]
        )
    if name == "steps":  # so many categories that a hidden layer reads only the numbers
        table = samples.numbers(400).assign(shop=lambda rows: (rows.index % 40).map("s{}".format))
        is_up = (table.a * table.b > 0) ^ (table.index % 40 < 4)
        return table[["a", "b", "shop"]].assign(label=np.where(is_up, "up", "down"))
    if name == "logs":
        table = samples.table(120)
        label = table.label.where(table.label == "ant", "other")
        return pd.DataFrame({"p_ant": (1 / (1 + np.exp(-table.a))).round(2), "label": label})
    if name in ("candidates", "clips", "scenes"):
        return getattr(proposals, name)(80)
    if name == "passages":
        return samples.questions().assign(context=samples.texts(seed=1).text)
    if name == "replies":
        values = -np.random.default_rng(0).exponential(size=(120, 3)).round(3)
        return pd.DataFrame({"logprobs": values.tolist(), "correct": values[:, 0] > -0.7})
    if name == "clustered":
        return samples.clustered(60, seed=1)
    if name == "gaps":
        return samples.table(120).replace({"site": {"south": "NA"}})
    if name == "patients":
        return samples.table(120).assign(patient_id=lambda rows: rows.index // 3)
    return getattr(samples, name)(120)


def save_model(folder):
    if folder.name == "vit":
        tiny.save(folder, "vit", "ForImageClassification", tiny.image_processor())
    elif folder.name == "resnet":
        tiny.save_deep_resnet(folder)
    elif folder.name == "io-tagger":
        calls = {"cat": "I-PET", "dog": "I-PET", "red": "I-LOC", "barn": "I-LOC"}
        scripted.tagger(folder, ["O", "I-PET", "I-LOC"], calls)
    elif folder.name in ("reranker", "recogniser", "detector"):
        shutil.copytree(getattr(proposals, folder.name)(), folder)
    elif folder.name == "extractor":
        tiny.save(folder, "bert", "ForQuestionAnswering", num_labels=2)
    elif folder.name == "bert":
        tiny.save(folder, "bert", id2label={0: "DOG", 1: "BARN", 2: "CAT"})
    else:
        tiny.save(folder, "t5", "ForSeq2SeqLM")
    return folder


def make(name, scratch):
    model, source, options = CASES[name]
    data, out = rows(source), FOLDER / name
    fit = uqtool.nvib_regularise if name.startswith("nvib") else uqtool.fit_head
    fit(
        model and save_model(scratch / model),
        data,
        out=out,
        bundle=bool(model),
        quiet=True,
        **options,
    )
    if name.endswith("updated"):
        later = samples.visits(60, 1).assign(target=lambda rows: rows.target + 2)
        uqtool.update(out, later, overwrite=True, quiet=True)
    if model:  # the bundle serves, so the scratch folder's name is dropped
        path = out / checkpoint.MANIFEST
        manifest = json.loads(path.read_text().replace(f"{scratch}/", ""))
        del manifest["checksum"]
        manifest["checksum"] = checkpoint._checksum(manifest)
        path.write_text(json.dumps(manifest, indent=1) + "\n")
    for file in checkpoint.REPORT_FILES if name != "vbll" else ["report.html"]:
        (out / file).unlink()
    (out / checkpoint.LOCK).unlink(missing_ok=True)

    if source.endswith(("images", "corners")):
        (out / "inputs").mkdir()
        for index, image in enumerate(data["image"][:3]):
            image.save(out / "inputs" / f"{index}.png")
    elif source in ("clips", "scenes"):
        (out / "inputs").mkdir()
        for path in data.iloc[:3, 0]:
            shutil.copy(path, out / "inputs")
    else:
        samples.write(pd.DataFrame(data)[: 120 if name == "vbll" else 6], out / "inputs.csv")
    predicted = uqtool.load(out).predict(next(out.glob("inputs*")))
    predicted = predicted[:6].drop(columns="path", errors="ignore")
    (out / "expected.jsonl").write_text(predicted.to_json(orient="records", lines=True))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name in CASES:
            if not (FOLDER / name).exists():
                make(name, Path(folder))

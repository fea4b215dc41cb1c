"""Every timm family and transformers classifier, through uqtool's own loading path.

    python -m benchmarks.sweep [PATTERN ...] [--results sweep.json] [--only-nvib]

Each architecture is built small and random, and saved. uqtool then loads the folder and reads three
rows in one batch. Their features, times the stored head, must give the logits that the library gave
for each row alone. The model is tried again without its head, at several depths, and with NVIB,
whose fast form must match the slow definition.

A step is `supported`, `refused` with uqtool's message, or `wrong`; the exit code is 1 if any is
wrong. A checkpoint that the library itself cannot make and run here is `unbuilt`. Each case runs in
a forked process with limits on memory and time, so this needs Linux.
"""

import argparse
import gc
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import timm
import torch
import transformers
from torch import Tensor

from benchmarks import sweep_models
from tests.nvib.reference import slow_nvib
from uqtool.backbones.depths import plan_taps
from uqtool.backbones.extractor import Extractor, pinned
from uqtool.backbones.features import Features
from uqtool.backbones.spec import BackboneSpec, Runtime
from uqtool.data.inputs import items_in_memory
from uqtool.errors import InputError
from uqtool.nvib import Nvib, Setting, attach

STEPS = ("classifier", "headless", "depths", "nvib")
TOLERANCE = 0.01  # of the largest difference between two rows
MEMORY, CPU_SECONDS = 5 * 2**30, 400  # for one case
Outcome = tuple[str, str]


def open_folder(folder: Path) -> Extractor:
    return Extractor(*pinned(BackboneSpec(model=str(folder)), Runtime()), Runtime())


def read(model: Extractor, rows: list[Any]) -> Tensor:
    return model.features(items_in_memory(rows, model.located.modality), "rows", cached=False).last


def require_close(found: Tensor, expected: Tensor) -> None:
    """Compare by how much the rows differ, so that a model deaf to its input cannot pass."""
    spread = float((expected.amax(dim=0) - expected.amin(dim=0)).max())
    error = float((found - expected).abs().max())
    assert error < TOLERANCE * spread, f"off by {error:.2g}, where rows differ by {spread:.2g}"


def try_classifier(model: Extractor, saved: sweep_models.Saved) -> str:
    features, head = read(model, saved.rows), model.info.own_head
    assert head is not None, f"the trained head was lost: {model.info.warnings}"
    require_close(features @ head.weight.T + head.bias, saved.logits)
    if model.located.modality == "text":  # a text past the stated limit is cut, and then fits
        assert read(model, ["the cat " * 400]).isfinite().all()
    return f"{model.info.features}; padding: {model.backbone.preprocessor.padding}"


def try_headless(model: Extractor, rows: list[Any]) -> str:
    require_close(read(model, rows), torch.cat([read(model, [row]) for row in rows]))
    return model.info.features


def try_depths(model: Extractor, rows: list[Any]) -> str:
    def tapped(some: list[Any]) -> Features:
        return model.features(items_in_memory(some, model.located.modality), "rows", cached=False)

    plain = read(model, rows)
    model.tap(plan_taps(model.info.stages, model.located.modality))
    if not model.taps:
        raise InputError("No trunk was found.")
    together, alone = tapped(rows), Features.join([tapped([row]) for row in rows])
    require_close(together.last, plain)
    require_close(together.layers["depths"], alone.layers["depths"])
    return f"{len(model.info.stages)} stations"


def try_nvib(model: Extractor, rows: list[Any]) -> str:
    nvib = attach(model.backbone.network, model.backbone.probe)
    stock = read(model, rows)
    nvib.check_identity(lambda: read(model, rows))
    with nvib.estimate_prior():
        read(model, rows)
    nvib.taus = nvib.solve(dict.fromkeys(nvib.groups, Setting(0.2, 0.5)), lambda: read(model, rows))
    together = read(model, rows)
    assert not torch.allclose(together, stock, atol=1e-6), "active taus changed nothing"
    require_close(together, torch.cat([read(model, [row]) for row in rows]))
    found = f"{len(nvib.layers)} layers; left alone: {', '.join(nvib.passed_over) or 'none'}"
    require_the_definition(model, nvib, rows[1])
    return found


@torch.no_grad()
def require_the_definition(model: Extractor, nvib: Nvib, row: Any) -> None:
    backbone, prior, taus = model.backbone, nvib.prior_tensors(), nvib.taus
    batch = backbone.prepare([items_in_memory([row], model.located.modality)[0]])
    fast = backbone(batch).last
    nvib.detach()
    moments = {name: each.float() for name, each in prior.items()}
    with slow_nvib(backbone.network, moments, taus, backbone.probe):
        slow = backbone(batch).last
    require_close(torch.cat([fast, stock := backbone(batch).last]), torch.cat([slow, stock]))


def outcome(step: Callable[[], str]) -> Outcome:
    try:
        return "supported", step()
    except InputError as error:
        return "refused", str(error)
    except Exception as error:
        return "wrong", describe(error)


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def run_case(group: str, case: str, folder: Path, only_nvib: bool) -> dict[str, Outcome]:
    try:
        saved = sweep_models.save(group, case, folder)
    except Exception as error:
        return {"classifier": ("unbuilt", describe(error))}
    model = open_folder(folder / "classifier")
    results = {"classifier": outcome(lambda: f"{saved.member}: {try_classifier(model, saved)}")}
    if (folder / "base").exists() and not only_nvib:
        results["headless"] = outcome(
            lambda: try_headless(open_folder(folder / "base"), saved.rows)
        )
    if results["classifier"][0] == "supported":
        if not only_nvib:
            again = open_folder(folder / "classifier")
            results["depths"] = outcome(lambda: try_depths(again, saved.rows))
        names = {type(layer).__name__ for layer in model.backbone.network.modules()}
        if any("Attention" in name or "Attn" in name for name in names):
            results["nvib"] = outcome(lambda: try_nvib(model, saved.rows))
    return results


def run_apart(group: str, case: str, only_nvib: bool) -> dict[str, Outcome]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)

        def child() -> None:
            resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
            resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
            os.environ["UQTOOL_CACHE"] = str(folder / "cache")
            text = json.dumps(run_case(group, case, folder, only_nvib))
            (folder / "results").write_text(text.replace(f"{folder}/", ""))

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        if not (folder / "results").exists():
            return {"classifier": ("wrong", f"the process ended with code {process.exitcode}")}
        return json.loads((folder / "results").read_text())


def summarise(results: dict[str, dict[str, Outcome]]) -> None:
    print(f"\ntimm {timm.__version__}, transformers {transformers.__version__}\n")
    print(
        "| group | step | tried | supported | refused | unbuilt | wrong |" + "\n" + "|---" * 7 + "|"
    )
    for group in dict.fromkeys(name.split()[0] for name in results):
        steps = [each for name, each in results.items() if name.split()[0] == group]
        for step in STEPS:
            if counts := Counter(each[step][0] for each in steps if step in each):
                cells = [counts[kind] for kind in ("supported", "refused", "unbuilt", "wrong")]
                print("|", " | ".join(map(str, [group, step, counts.total(), *cells])), "|")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'timm *' or '* bert:*'")
    parser.add_argument("--results", type=Path, help="a JSON file to write, and to resume from")
    parser.add_argument("--only-nvib", action="store_true", help="skip `headless` and `depths`")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    # Imported once here, and not in every child.
    for name in ("BertModel", "AutoTokenizer", "AutoImageProcessor", "TorchvisionBackend"):
        getattr(transformers, name, None)
    gc.freeze()  # or each child's collector copies every page that holds an object

    resumed = options.results and options.results.exists()
    results = json.loads(options.results.read_text()) if resumed else {}
    for group, case in sweep_models.cases():
        name = f"{group} {case}"
        if name not in results and any(fnmatch(name, each) for each in options.patterns):
            results[name] = run_apart(group, case, options.only_nvib)
            for step, (kind, detail) in results[name].items():
                print(f"{name} | {step} | {kind} | {detail}", flush=True)
            if options.results:
                options.results.write_text(json.dumps(results, indent=1))
    summarise(results)
    return any(kind == "wrong" for each in results.values() for kind, _ in each.values())


if __name__ == "__main__":
    sys.exit(main())

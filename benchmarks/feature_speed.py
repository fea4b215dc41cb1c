"""The feature pass against the bare backbone (images) and against a plain loop (texts).

    UQTOOL_DATA=DATA python -m benchmarks.feature_speed [CASE ...] [--repeats 5]

uqtool's side is a whole pass over an empty cache: it reads and hashes the rows, decodes or
tokenises them, runs the model and writes the cache. Loading and checking the model are left out.
The two take turns. The CPU counts the CPU time of all threads, so decoding is charged in full even
where it overlaps the model; CUDA counts wall time.
"""

import argparse
import os
import shutil
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

import timm
import torch
import transformers
from torch import Tensor

from benchmarks.timing import seconds_in_turns
from uqtool.backbones.batching import IMAGES
from uqtool.backbones.extractor import Extractor, pinned
from uqtool.backbones.loading.entry import choose_device
from uqtool.backbones.preprocessing import TextPreprocessor
from uqtool.backbones.spec import BackboneSpec, Runtime
from uqtool.data.guessing import guess_input_columns
from uqtool.data.inputs import Items
from uqtool.data.schema import InputSchema
from uqtool.data.sources import Reader
from uqtool.storage.cache_folder import cache_folder

RESNET, MINILM = "timm/resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2"
TARGETS = {"image": 0.85, "text": 1.5}
PLAIN_BATCH = 32


@dataclass(frozen=True)
class Case:
    model: str
    data: str
    rows: int
    image_size: int | None = None
    column: str | None = None


CASES = {
    "photos": Case(RESNET, "imagenet-sample:test", 96),
    "thumbnails": Case(RESNET, "cifar10:test", 256, image_size=128),
    "sentences": Case(MINILM, "sst2:validation", 256),
    "phrases": Case(MINILM, "sst2:train", 384),
    "queries": Case(MINILM, "clinc150:test", 512),
    "dialogues": Case(MINILM, "dialogsum:validation", 32, column="dialogue"),
}


def read_items(case: Case, model: Extractor) -> Items:
    table, modality = Reader().open(case.data).scored_table(), model.located.modality
    labels = list(table.class_names)
    columns = [case.column] if case.column else guess_input_columns(table, modality, labels)
    return InputSchema(modality=modality, columns=columns).read(table).take(range(case.rows))


def bare_backbone(case: Case, model: Extractor, items: Items) -> Callable[[], Tensor]:
    """timm's model on tensors that are already on the device, in batches of uqtool's size."""
    device = model.runtime.device
    network = timm.create_model(f"hf-hub:{case.model}", pretrained=True, num_classes=0)
    network = network.to(device).eval()
    pixels = model.backbone.prepare([items[row] for row in range(len(items))])["pixel_values"]
    batches = pixels.split(IMAGES[device])  # in uqtool's memory layout too
    return lambda: torch.cat([network(batch) for batch in batches]).cpu()


def plain_loop(case: Case, model: Extractor, items: Items) -> Callable[[], Tensor]:
    """Batches of 32 in file order, each padded to its longest, then the model's own pooling."""
    device, limit = model.runtime.device, model.info.preprocessing["max_length"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(case.model)
    network = transformers.AutoModel.from_pretrained(case.model).to(device).eval()
    texts = [items[row][0] for row in range(len(items))]

    def embed(texts: list[str]) -> Tensor:
        batch = tokenizer(
            texts, padding=True, truncation=True, max_length=limit, return_tensors="pt"
        ).to(device)
        mask = batch["attention_mask"][:, :, None]
        mean = (network(**batch).last_hidden_state * mask).sum(dim=1) / mask.sum(dim=1)
        return torch.nn.functional.normalize(mean, dim=1).cpu()

    starts = range(0, len(texts), PLAIN_BATCH)
    return lambda: torch.cat([embed(texts[start : start + PLAIN_BATCH]) for start in starts])


def padding_factor(model: Extractor, items: Items) -> str:
    """Return the plain loop's tokens over the real ones: the most that sorting can save."""
    preprocessor = model.backbone.preprocessor
    if not isinstance(preprocessor, TextPreprocessor):
        return ""
    lengths = torch.tensor(preprocessor.lengths([items[row] for row in range(len(items))]))
    lengths = lengths.clamp(max=preprocessor.max_length)
    padded = sum(len(batch) * batch.max() for batch in lengths.split(PLAIN_BATCH))
    return f"{padded / lengths.sum():.2f}"


def compare(name: str, runtime: Runtime, repeats: int) -> str:
    case = CASES[name]
    spec = BackboneSpec(model=case.model, image_size=case.image_size)
    model = Extractor(*pinned(spec, runtime), runtime)
    items, modality = read_items(case, model), model.located.modality
    baseline = (bare_backbone if modality == "image" else plain_loop)(case, model, items)

    def whole_pass() -> Tensor:
        shutil.rmtree(cache_folder("features"))
        return model.features(items.take(range(len(items))), name).last  # hashed afresh

    difference = float((whole_pass() - baseline()).abs().max())  # warms both up as well
    pairs = seconds_in_turns(baseline, whole_pass, repeats, runtime.device)
    low, ratio, high = statistics.quantiles([a / b for a, b in pairs], method="inclusive")
    theirs, ours = (len(items) / statistics.median(each) for each in zip(*pairs, strict=True))
    return (
        f"| {name} | {len(items)} of {case.data} | {theirs:.1f} | {ours:.1f} "
        f"| {ratio:.2f} ({low:.2f} to {high:.2f}) "
        f"| {TARGETS[modality]}, {'met' if ratio >= TARGETS[modality] else 'missed'} "
        f"| {padding_factor(model, items)} | {difference:.0e} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; default all")
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda"])
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"There is no case {unknown[0]!r}. Use {', '.join(CASES)}.")
    if options.repeats < 2:
        parser.error("Quartiles need --repeats 2 or more.")

    runtime = Runtime(device=choose_device(options.device))
    print(
        f"{runtime.device}, {torch.get_num_threads()} threads, torch {torch.__version__}, "
        f"{options.repeats} repeats\n\n"
        "| case | rows | baseline, rows/s | uqtool, rows/s | ratio (quartiles) | target "
        "| baseline's tokens ÷ real | largest difference |\n|---|---|---|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as cache, torch.no_grad():
        os.environ["UQTOOL_CACHE"] = cache
        for name in options.cases or CASES:
            print(compare(name, runtime, options.repeats), flush=True)


if __name__ == "__main__":
    main()

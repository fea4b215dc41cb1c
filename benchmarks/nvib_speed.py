"""Time and peak memory of whole models with active taus, against stock attention in one run.

    python -m benchmarks.nvib_speed [MODEL ...] [--device cpu] [--repeats 25]

The two forms share their weights and take turns, so other load on the machine slows both alike.
The CPU runs float32 on one thread and counts CPU time. CUDA runs bfloat16 and counts wall time.
Each run is also made with the rewritten attention at identity, and compared with the stock one.
"""

import argparse
import copy
import gc
import itertools
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import timm
import torch
import transformers
from torch import Tensor, nn

from benchmarks.timing import seconds_in_turns
from uqtool.nvib import Nvib, Setting, Taus, attach

MODELS: dict[str, tuple[str, Any]] = {
    "distilbert": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "AutoModel"),
    "bert": ("google-bert/bert-base-uncased", "AutoModel"),
    "roberta": ("FacebookAI/roberta-base", "AutoModel"),
    "xlm-roberta": ("FacebookAI/xlm-roberta-base", "AutoModel"),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
    "dinov2": ("facebook/dinov2-small", "AutoModel"),
    "timm-vit": ("vit_small_patch16_224", None),  # random weights
    "modernbert": ("answerdotai/ModernBERT-base", "AutoModel"),
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", "AutoModel"),
    "t5": ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
    "bart": ("facebook/bart-large-cnn", "AutoModelForSeq2SeqLM"),
    "gpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    "gpt-neox": ("EleutherAI/pythia-70m", "AutoModelForCausalLM"),
    "llama": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
}
SETTING = Setting(prior_mass=0.1, tau_sigma=0.5)
TARGET_TOKENS, NEW_TOKENS = 32, 16
MEMORY_LIMIT = 1.15

Run = Callable[[nn.Module], Any]


def load(name: str, device: torch.device) -> Any:
    source, auto = MODELS[name]
    if auto is None:
        model = timm.create_model(source)
    else:
        model = getattr(transformers, auto).from_pretrained(source)
    return model.to(device, torch.float32 if device.type == "cpu" else torch.bfloat16).eval()


def make_batch(model: Any, rows: int, tokens: int) -> dict[str, Tensor]:
    """Return random images, or random tokens with padding in every second row."""
    weight = next(model.parameters())
    argument = getattr(model, "main_input_name", "x")
    if argument != "input_ids":
        return {argument: torch.randn(rows, 3, 224, 224).to(weight)}
    mask = torch.ones(rows, tokens, dtype=torch.long)
    mask[1::2, -tokens // 4 :] = 0
    batch = {"input_ids": torch.randint(1000, 20000, (rows, tokens)), "attention_mask": mask}
    if model.config.is_encoder_decoder:
        batch["decoder_input_ids"] = torch.randint(1000, 20000, (rows, TARGET_TOKENS))
    elif model.can_generate():
        batch["attention_mask"] = mask.flip(1)
    return {key: tensor.to(weight.device) for key, tensor in batch.items()}


def workloads(model: Any, batch: dict[str, Tensor]) -> Iterator[tuple[str, Run]]:
    generates = isinstance(model, transformers.GenerationMixin)
    options = {"use_cache": False} if generates else {}
    yield "forward", lambda form: form(**batch, **options)

    def generate(beams: int) -> Run:
        return lambda form: form.generate(
            batch["input_ids"],
            attention_mask=batch["attention_mask"],
            num_beams=beams,
            do_sample=False,
            min_new_tokens=NEW_TOKENS,
            max_new_tokens=NEW_TOKENS,
        )

    if generates:
        yield "greedy", generate(1)
        if model.config.is_encoder_decoder:
            yield "4 beams", generate(4)


def identity(run: Run, stock: nn.Module, regularised: nn.Module, nvib: Nvib) -> str:
    with nvib.measure():  # keeps the rewritten attention in use, which identity alone would bypass
        found = run(regularised)
    expected = run(stock)
    if not torch.is_tensor(expected):
        found, expected = found[0], expected[0]
    if expected.is_floating_point():
        return f"{(found - expected).abs().max():.0e} of {expected.abs().max():.0f}"
    return "same tokens" if torch.equal(found, expected) else "OTHER TOKENS"


def working_bytes(run: Run, model: nn.Module, device: torch.device) -> int:
    """Return the peak of what the run allocates through torch."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run(model)
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run(model)
    events = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
    events.sort(key=lambda each: each.start_ns())
    return max(itertools.accumulate(each.nbytes() for each in events))


def compare(name: str, device: torch.device, options: argparse.Namespace) -> Iterator[str]:
    torch.manual_seed(0)
    stock = load(name, device)
    weights = list(stock.parameters())
    weight_bytes = sum(each.nbytes for each in weights)
    regularised = copy.deepcopy(stock, {id(each): each for each in weights})
    batch, probe = make_batch(stock, options.rows, options.tokens), make_batch(stock, 1, 5)

    nvib = attach(regularised, lambda: regularised(**probe))
    with nvib.estimate_prior():
        regularised(**batch)
    prior = nvib.prior_tensors()
    taus = nvib.solve(dict.fromkeys(nvib.groups, SETTING), lambda: regularised(**batch))
    forms = (stock, regularised)

    for workload, run in workloads(stock, batch):
        nvib.taus = Taus()
        at_identity = identity(run, stock, regularised, nvib)
        # Attaching afresh makes the next run pay for NVIB's constants.
        nvib.detach()
        nvib = attach(regularised, lambda: regularised(**probe))
        nvib.load_prior(prior)
        nvib.taus = taus
        gc.collect()
        stock_bytes, nvib_bytes = (working_bytes(run, form, device) for form in forms)

        pairs = seconds_in_turns(
            partial(run, stock), partial(run, regularised), options.repeats, device.type
        )
        low, ratio, high = statistics.quantiles([b / a for a, b in pairs], method="inclusive")
        memory = (weight_bytes + nvib_bytes) / (weight_bytes + stock_bytes)
        time_limit = 1.10 if workload == "forward" and device.type == "cpu" else 1.25
        misses = ["time"] if ratio > time_limit else []
        misses += ["memory"] if memory > MEMORY_LIMIT else []
        yield (
            f"| {name} | {workload} | {1000 * statistics.median(a for a, _ in pairs):.0f} "
            f"| {ratio:.2f} ({low:.2f} to {high:.2f}) | {memory:.2f} "
            f"| {stock_bytes / 1e6:.0f} → {nvib_bytes / 1e6:.0f} | {', '.join(misses) or 'none'} "
            f"| {at_identity} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}; default all")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=25)
    options = parser.parse_args()
    if unknown := [name for name in options.models if name not in MODELS]:
        parser.error(f"There is no model {unknown[0]!r}. Use {', '.join(MODELS)}.")
    if options.repeats < 2:
        parser.error("Quartiles need --repeats 2 or more.")

    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(
        f"{options.device}, torch {torch.__version__}, transformers {transformers.__version__}, "
        f"{options.rows} rows of {options.tokens} tokens, {options.repeats} repeats\n\n"
        "| model | run | stock, ms | time ratio (quartiles) | peak memory ratio "
        f"| MB besides weights | targets missed | difference at identity |\n{'|---' * 8}|"
    )
    with torch.no_grad():
        for name in options.models or MODELS:
            for line in compare(name, torch.device(options.device), options):
                print(line, flush=True)


if __name__ == "__main__":
    main()

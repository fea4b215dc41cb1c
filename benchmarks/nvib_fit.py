"""NVIB's gradient fit beside a temperature, the paper's search and a rank-1 LoRA from peft.

    python -m benchmarks.nvib_fit [CASE ...] [--rows 25] [--seeds 3] [--methods nvib lora]

LoRA gets NVIB's rows, steps, optimiser and temperature, and the best of four learning rates on the
held-out rows; its time is that of one rate. `+old` adds the old domain's rows, as --prior-data.
Every method but `original` has a temperature. ± is the standard error of the paired difference
from `temperature`, over test rows; with several seeds, each row's scores are averaged first.
"""

import argparse
import copy
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import peft
import torch

from uqtool.backbones.token_scores import best_temperature, open_generator
from uqtool.commands.nvib_regularise import set_up_for_nvib
from uqtool.data.rows import Rows
from uqtool.fitting.nvib.gradient import PRIOR_STEPS, Descent, fit_by_gradient
from uqtool.fitting.nvib.models import Classifier, Model, TextGenerator
from uqtool.fitting.nvib.regularise import HELD_OUT_SHARE, read_old_domain, regularise
from uqtool.fitting.setup import open_inputs
from uqtool.messages import recording
from uqtool.metrics import generation
from uqtool.nvib import Taus, attach
from uqtool.options.parse import parse_options
from uqtool.sampling import split

CASES: dict[str, dict[str, Any]] = {
    "t5": {
        "model": "google-t5/t5-small",
        "data": "dialogsum",
        "prior_data": "cnn_dailymail",
        "max_length": 128,
        "num_beams": 1,
        "max_new_tokens": 48,
        "min_new_tokens": 0,
    },
    "tweets": {
        "model": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "data": "tweeteval",
        "prior_data": "sst2",
    },
    "gpt2": {
        "model": "distilbert/distilgpt2",
        "data": "dialogsum",
        "input_column": "dialogue",
        "prior_data": "cnn_dailymail",
        "max_length": 64,
    },
}
METHODS = ("original", "temperature", "search", "nvib", "nvib+old", "lora", "lora+old")
LORA_RATES = (0.003, 0.01, 0.03, 0.1)
LORA_MODULES = r".*\.(q|v|q_lin|v_lin|c_attn)"
OLD_ROWS = {"text": 50, "classes": 400}


class Lora:
    def __init__(self, network: Any, rate: float) -> None:
        transposed = network.config.model_type == "gpt2"
        config = peft.LoraConfig(
            r=1, lora_alpha=1, target_modules=LORA_MODULES, fan_in_fan_out=transposed
        )
        peft.inject_adapter_in_model(config, network).eval()
        self.network, self.rate = network, rate
        self._scale(0.0)

    def parameter_groups(self) -> list[dict[str, Any]]:
        values = [each for each in self.network.parameters() if each.requires_grad]
        return [{"params": values, "lr": self.rate}]

    @contextmanager
    def applied(self) -> Iterator[None]:
        self._scale(1.0)
        yield
        self._scale(0.0)

    def _scale(self, scaling: float) -> None:
        for layer in self.network.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.scaling["default"] = scaling


class Case:
    def __init__(self, name: str, rows: int | None, seed: int) -> None:
        options = parse_options("nvib-regularise", CASES[name] | {"seed": seed, "metric": "nll"})
        opened = open_inputs(options.model, options)
        assert opened.extractor is not None
        setup, self.extractor = set_up_for_nvib(opened), opened.extractor
        pool = setup.fitting.sample(rows, seed)
        self.setup, self.seed, self.lora_rate = replace(setup, fitting=pool), seed, None
        parts = split(pool.strata(), round(HELD_OUT_SHARE * len(pool)), seed)
        self.rows, self.held_out = map(pool.take, parts)
        old = read_old_domain(setup, must_measure=True)
        assert old is not None and old.unseen is not None
        self.replay_rows = old.rows
        self.old = old.unseen.sample(OLD_ROWS["text" if setup.roles.generation else "classes"], 0)

    def load(self) -> Model:
        """Load the model afresh."""
        if self.setup.roles.generation is not None:
            return TextGenerator(open_generator(self.extractor, self.setup.roles.generation))
        fresh = self.extractor.changed(None)
        return Classifier(fresh.backbone, fresh.runtime, copy.deepcopy(self.setup.own_head))

    def fit(self, method: str, kept: ExitStack) -> tuple[Model, float, float]:
        """Return the model, its temperature and the CPU seconds."""
        replay_rows = self.replay_rows if method.endswith("+old") else None
        if method.startswith("lora"):
            rates = [self.lora_rate] if replay_rows and self.lora_rate else LORA_RATES
            runs = (self._lora(rate, replay_rows) for rate in rates)
            _, self.lora_rate, model, lora, *rest = min(runs, key=lambda run: run[0])
            kept.enter_context(lora.applied())
            return model, *rest
        model, start = self.load(), time.process_time()
        if method == "original":
            return model, 1.0, 0.0
        if method != "temperature":
            nvib = attach(model.reader.network, model.reader.probe)
        if method == "search":
            found = regularise(self.setup, self.extractor)
            nvib.load_prior(found.tensors)
            nvib.taus = Taus.from_json(found.record.taus)
        elif method != "temperature":
            fit = fit_by_gradient(model, nvib, self.rows, self.held_out, replay_rows, self.seed)
            if fit.tuned is not None:
                nvib.taus = fit.tuned
                return model, fit.temperature, time.process_time() - start
        temperature = best_temperature(model.scores(self.setup.fitting))
        return model, temperature, time.process_time() - start

    def _lora(self, rate: float, replay_rows: Rows | None) -> tuple[Any, ...]:
        model = self.load()
        torch.manual_seed(self.seed)
        some = self.rows.sample(PRIOR_STEPS * model.step_rows, self.seed)
        first = best_temperature(model.scores(some))  # not charged to LoRA, unlike to NVIB
        start, lora = time.process_time(), Lora(model.reader.network, rate)
        Descent(model, lora, first, self.seed).run(self.rows, replay_rows)
        with lora.applied():
            found = model.scores(self.held_out)
        seconds = time.process_time() - start
        return found.sum(axis=0)[:-1].min(), rate, model, lora, best_temperature(found), seconds


@torch.no_grad()
def scores(model: Model, rows: Rows, temperature: float) -> dict[str, np.ndarray]:
    found = {}
    for batch in model.batches(rows):
        logits, labels, counts = model.logits(rows.take(batch))
        log_probs = (logits.float() / temperature).log_softmax(dim=1)
        top, predicted = log_probs.max(dim=1)
        parts = -log_probs.gather(1, labels[:, None])[:, 0], top.exp(), predicted == labels
        for row, *own in zip(batch, *(each.split(counts) for each in parts), strict=True):
            found[row] = generation.token_scores(*(each.numpy() for each in own))
    return {key: np.stack([found[row][key] for row in range(len(rows))]) for key in found[0]}


def measure(case: Case, method: str) -> dict[str, Any]:
    with ExitStack() as kept:
        model, temperature, seconds = case.fit(method, kept)
        test = case.setup.plan.test
        found: dict[str, Any] = {"seconds": seconds}
        for name, rows in (("new", test), ("old", case.old)):
            statistics = generation.statistics(scores(model, rows, temperature))
            found[name] = statistics["nll"].columns
            found.setdefault("ece", statistics["ece"].reduce(statistics["ece"].columns.mean(0)))
        if case.setup.task.name == "summarisation" and method != "original":
            overlaps = generation.rouge_l(model.generate(test), test.targets.tolist())
            found["rouge"] = np.column_stack([overlaps, np.ones(len(test))])
    return found


def paired(ours: np.ndarray, baseline: np.ndarray) -> str:  # (rows, 2): totals and counts
    counts = ours[:, 1]
    gap = (ours - baseline)[:, 0].sum() / counts.sum()
    error = ((ours - baseline)[:, 0] - gap * counts).std(ddof=1) / counts.mean() / len(ours) ** 0.5
    return f"{ours[:, 0].sum() / counts.sum():.3f} ({gap:+.3f} ± {error:.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--rows", type=int, help="labelled rows; else the whole validation split")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(
        "| case | method | NLL | ECE | ROUGE-L | old domain's NLL | seconds |\n" + "|---" * 7 + "|"
    )
    with recording(quiet=True, silent=True):
        for name in options.cases:
            cases = [Case(name, options.rows, seed) for seed in range(options.seeds)]
            means: dict[str, dict[str, Any]] = defaultdict(dict)
            for method in dict.fromkeys(["temperature", *options.methods]):
                runs = [measure(case, method) for case in cases]
                ours = means[method] = {k: np.mean([x[k] for x in runs], axis=0) for k in runs[0]}
                new, rouge, old = (
                    paired(ours[key], means["temperature"][key]) if key in ours else ""
                    for key in ("new", "rouge", "old")
                )
                rates = f" at {[x.lora_rate for x in cases]}" if method.startswith("lora") else ""
                print(
                    f"| {name} | {method}{rates} | {new} | {ours['ece']:.3f} | {rouge} | {old} "
                    f"| {ours['seconds']:.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()

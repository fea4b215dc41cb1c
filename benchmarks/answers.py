"""The answer head beside agreement among five sampled answers, and its cost beside plain greedy.

    UQTOOL_DATA=DATA OMP_NUM_THREADS=1 python -m benchmarks.answers [CASE ...] [--rows 200]

Agreement is the share of the samples (temperature 1) that match the greedy answer with an F1 of
0.5. Plain greedy is transformers' `generate` on the same batches, stopping at a line break too.
"""

import argparse
import statistics
import time
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

import uqtool
from benchmarks.promises import quiet_folder
from benchmarks.timing import seconds_in_turns
from uqtool.data.sources import Reader
from uqtool.tasks.answers.grading import is_right

CASES: dict[str, dict[str, Any]] = {
    "xquad": {"model": "google/flan-t5-small", "max_new_tokens": 16},
    "qa_wikidata": {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "prompt": "Oslo is located in Norway\nThe language of Hamlet is English\n{inputs}",
        "max_new_tokens": 8,
    },
}
SAMPLES = 5
TIMED_ROWS = 64


class Case:
    def __init__(self, name: str, rows: int) -> None:
        with quiet_folder() as out:
            uqtool.fit_head(data=name, out=out, quiet=True, **CASES[name])
            self.model = uqtool.load(out)
        table = Reader().open(f"{name}:test").scored_table()
        self.table = table.take(np.sort(np.random.default_rng(0).permutation(len(table))[:rows]))
        self.predictor, manifest = self.model._model, self.model._manifest
        self.inputs, self.reader = (
            manifest.read_inputs(self.table),
            self.predictor.members["fitted"].source,
        )
        self.answerer = self.reader.answerer
        self.references = self.predictor.task.read_targets(self.table, manifest.targets.columns, {})
        tokenizer = self.answerer.tokenizer
        breaks = [at for at in range(len(tokenizer)) if "\n" in tokenizer.decode([at])]
        self.ends = [*filter(None, self.answerer.ends), *breaks]

    def generate(self, rows: int, **sampling: Any) -> list[list[str]]:
        answerer, found = self.answerer, {}
        prompts = [answerer.prompter(self.inputs[row], "") for row in range(rows)]
        for batch in self.reader.batches(prompts):
            inputs = answerer.generator.pad([prompts[at].tokens for at in batch], generating=True)
            tokens = answerer.network.generate(
                **inputs,
                **sampling,
                max_new_tokens=answerer.prompter.new_tokens,
                eos_token_id=self.ends,
                pad_token_id=answerer.tokenizer.pad_token_id,
            )
            new = tokens[:, inputs["input_ids"].shape[1] * answerer.is_causal :]
            texts = answerer.tokenizer.batch_decode(new, skip_special_tokens=True)
            found.update(zip(batch, np.reshape(texts, (len(batch), -1)).tolist(), strict=True))
        return [found[row] for row in range(rows)]


@torch.no_grad()
def measure(name: str, rows: int) -> None:
    case, start = Case(name, rows), time.process_time()
    ours = case.model.predict(case.table.arrow.take(case.table.rows).to_pandas())
    seconds, start = time.process_time() - start, time.process_time()
    torch.manual_seed(0)
    samples = case.generate(
        rows, do_sample=True, temperature=1.0, top_k=0, num_return_sequences=SAMPLES
    )
    sampling = time.process_time() - start

    right = [
        is_right(*pair, "contains") for pair in zip(ours.prediction, case.references, strict=True)
    ]
    pairs = zip(ours.prediction, samples, strict=True)
    agreement = [np.mean([is_right(each, [said], "f1") for each in some]) for said, some in pairs]
    scores = {
        "head": ours.confidence,
        "sequence probability": ours.sequence_probability,
        "agreement": agreement,
    }
    print(
        f"{name}, {rows} rows. AUROC:",
        {k: round(roc_auc_score(right, x), 3) for k, x in scores.items()},
    )
    print(f"  CPU seconds: {seconds:.0f} for the head; agreement takes {sampling:.0f} more")

    few = case.table.arrow.take(case.table.rows[:TIMED_ROWS]).to_pandas()
    times = seconds_in_turns(
        lambda: case.model.predict(few), lambda: case.generate(TIMED_ROWS), 5, "cpu"
    )
    ratios = sorted(a / b for a, b in times)
    print(
        f"  predict over plain greedy: {statistics.median(ratios):.2f}× "
        f"({ratios[0]:.2f} to {ratios[-1]:.2f})",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--rows", type=int, default=200, help="of the test rows")
    options = parser.parse_args()
    for name in options.cases:
        measure(name, options.rows)


if __name__ == "__main__":
    main()

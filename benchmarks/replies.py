"""Writes replies/train.jsonl and test.jsonl: a local model's answers, in the form of OpenAI's.

    UQTOOL_DATA=DATA python -m benchmarks.replies && uqtool run recipes/replies.yaml

The questions, the prompt and the model are those of recipes/qa-wikidata.yaml.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.answers import CASES
from uqtool.data.sources import Reader

CASE, ALTERNATIVES, BATCH = CASES["qa_wikidata"], 5, 40


@torch.no_grad()
def replies(questions: list[str], network: Any, tokenizer: Any) -> Iterator[list[dict[str, Any]]]:
    def token(number: int, logprob: float) -> dict[str, Any]:
        return {"token": tokenizer.decode([number]), "logprob": logprob}

    for start in range(0, len(questions), BATCH):
        prompts = [CASE["prompt"].format(inputs=x) for x in questions[start : start + BATCH]]
        output = network.generate(
            **tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt"),
            max_new_tokens=CASE["max_new_tokens"],
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best = torch.stack(output.logits, dim=1).log_softmax(dim=2).topk(ALTERNATIVES)
        for numbers, values in zip(best.indices.tolist(), best.values.tolist(), strict=True):
            content = []
            for step in zip(numbers, values, strict=True):
                top = list(map(token, *step))
                if content and ("\n" in top[0]["token"] or step[0][0] == tokenizer.eos_token_id):
                    break  # an API does not return its stop sequence
                content.append(top[0] | {"top_logprobs": top})
            yield content


def main() -> None:
    network = AutoModelForCausalLM.from_pretrained(CASE["model"], dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(CASE["model"])
    Path("replies").mkdir()
    for split in ("train", "test"):
        table = Reader().open(f"qa_wikidata:{split}").scored_table()
        questions, references = (table.column(x).to_pylist() for x in ("inputs", "targets"))
        rows = zip(questions, references, replies(questions, network, tokenizer), strict=True)
        lines = (
            json.dumps({"question": x, "references": y, "logprobs": {"content": z}}) + "\n"
            for x, y, z in rows
        )
        Path("replies", f"{split}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()

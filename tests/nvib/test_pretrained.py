"""Real weights, whose large norms and sharp attention random ones lack."""

import pytest
import torch
import transformers

from tests.nvib import tiny
from uqtool.nvib import Setting, attach

pytestmark = pytest.mark.hub

TEXTS = [
    "The harbour froze in January, and the ferries stayed in port until the thaw.",
    "A dull film.",
    "She repaired the bicycle herself and rode it to the coast.",
]


def load(name, auto, side="right"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    return auto.from_pretrained(name, dtype=torch.float32).eval(), inputs


def regularise(model, run):
    nvib = attach(model)
    assert nvib.check_identity(run) < 1e-3
    with nvib.estimate_prior():
        run()
    nvib.taus = nvib.solve(dict.fromkeys(nvib.groups, Setting(0.1, 0.5)), run, passes=3)
    with nvib.measure() as mass:
        run()
    assert tiny.by_group(mass) == pytest.approx(dict.fromkeys(nvib.groups, 0.1), abs=0.03)


@torch.no_grad()
def test_a_classifier_stays_close_in_bfloat16(kernel):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, inputs = load(name, transformers.AutoModelForSequenceClassification)
    stock = model(**inputs).logits
    regularise(model, lambda: model(**inputs).logits)

    full = model(**inputs).logits
    half = model.bfloat16()(**inputs).logits

    assert (half - full).abs().max() < 0.1 < (stock - full).abs().max()


@pytest.mark.parametrize(
    ("name", "auto", "side"),
    [
        ("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM, "right"),
        ("distilbert/distilgpt2", transformers.AutoModelForCausalLM, "left"),
    ],
)
def test_cached_beam_search_equals_uncached(name, auto, side):
    model, inputs = load(name, auto, side)
    real = inputs["attention_mask"].bool()
    labels = inputs["input_ids"].masked_fill(~real, -100)
    regularise(model, lambda: model(**inputs, labels=labels).logits[real])

    cached, uncached = (
        model.generate(**inputs, num_beams=2, max_new_tokens=5, use_cache=use_cache)
        for use_cache in (True, False)
    )
    assert torch.equal(cached, uncached)

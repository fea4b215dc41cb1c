"""One layer: the authors' outputs, large key biases, and what it allocates."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import BartConfig
from transformers.models.bart.modeling_bart import BartAttention

from tests.nvib import tiny
from uqtool.nvib import Tau, Taus, attach
from uqtool.nvib.attention import Call, attend
from uqtool.nvib.fold import Folded

GOLDEN = Path(__file__).parents[3] / "shared" / "design" / "nvib-golden.safetensors"


@pytest.mark.shared
@pytest.mark.parametrize(
    "case", [f"{kind}{i}" for kind in ("self", "causal", "cross") for i in "012"]
)
def test_the_golden_vectors_match(case, kernel, monkeypatch):
    golden = load_file(GOLDEN)
    with safe_open(GOLDEN, "pt") as file:
        heads, settings = int(file.metadata()["heads"]), json.loads(file.metadata()["cases"])[case]
    z, keep = golden["z"], golden["keep"]
    layer = BartAttention(z.shape[-1], heads, config=BartConfig()).double().eval()
    layer.load_state_dict({name: golden[name] for name in layer.state_dict()})
    nvib = attach(layer, lambda: layer(z))
    nvib.load_prior(
        {name.replace("prior", "encoder.0"): x for name, x in golden.items() if "prior." in name}
    )
    nvib.taus = Taus(encoder=Tau(settings["tau_alpha"], settings["tau_sigma"]))

    cross = settings["kind"] == "cross"
    queries = golden["x"] if cross else z
    mask = keep[:, None, None].expand(-1, 1, queries.shape[1], -1)
    mask = mask.tril() if settings["kind"] == "causal" else mask
    masses = []
    # The layer stands alone, so only the recording of A_0 is replaced, to see every query's.
    monkeypatch.setattr("uqtool.nvib.model.RealTokens.queries", lambda *_: None)
    with nvib.measure() as mass:
        mass.record = lambda _, odds, real, eps, offset: masses.append((odds - offset).sigmoid())
        output, _ = layer(queries, key_value_states=z if cross else None, attention_mask=mask)

    assert_close(output, golden[f"{case}.output"], atol=1e-10, rtol=0)
    assert_close(masses[0].mT, golden[f"{case}.prior_mass"], atol=1e-10, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_large_key_bias_keeps_its_fraction_in_half_precision(dtype, kernel):
    generator = torch.Generator().manual_seed(0)
    query, key, value = torch.randn(3, 2, 2, 6, 8, generator=generator).to(dtype)
    key_bias = torch.randn(2, 1, 1, 6, generator=generator)

    output = attend(Call(query, key, value, 0.125, query, key_bias + 10_000), Folded())

    weights = (query.float() @ key.float().mT * 0.125 + key_bias).softmax(dim=-1)
    assert_close(output.float(), (weights @ value.float()).transpose(1, 2), atol=0.02, rtol=0)


class LargestSquare(TorchDispatchMode):
    """Finds the largest storage behind any tensor that is tokens by tokens."""

    def __init__(self, tokens):
        super().__init__()
        self.tokens, self.bytes = tokens, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result) and sum(size >= self.tokens for size in result.shape[-2:]) == 2:
            self.bytes = max(self.bytes, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("family", ["bert", "bart", "t5", "gpt2", "llama"])
@pytest.mark.parametrize("padded", [False, True])
def test_no_tokens_by_tokens_matrix_outgrows_the_stock_model(family, padded):
    model, nvib = tiny.regularised(family)
    tokens = 160 if family != "bart" else 60
    ids = torch.full((6, tokens), 5)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    inputs["attention_mask"][0, -3:] = 0 if padded else 1
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids

    def largest(taus):
        with nvib.using(taus), torch.no_grad(), LargestSquare(tokens) as watch:
            model(**inputs)
        return watch.bytes

    # Stock attention turns a boolean mask into floats inside the kernel's wrapper.
    float_mask = ids.numel() * tokens * 8 if padded else 0
    assert largest(nvib.taus) <= max(largest(Taus()), float_mask)

import pytest
import torch
from torch.testing import assert_close

from tests.backbones.tiny import tokenizer
from tests.nvib import tiny
from uqtool.backbones.generator import Generator
from uqtool.backbones.preprocessing import TextPreprocessor
from uqtool.backbones.spec import Runtime


@pytest.mark.parametrize("family", ["bart", "marian", "t5"])
@pytest.mark.parametrize("regularised", [False, True])
def test_beams_leave_the_cross_attention_keys_in_place(family, regularised):
    model = tiny.regularised(family)[0] if regularised else tiny.build(family)
    expected = tiny.generate(model, tiny.batch(family), num_beams=3)

    preprocessor = TextPreprocessor(settings={}, tokenizer=tokenizer(), max_length=32)
    network = Generator(model, preprocessor, Runtime()).network
    keys = []

    def watch(module, args, output):
        (cache,) = (each for each in output.values() if hasattr(each, "cross_attention_cache"))
        keys.append(cache.cross_attention_cache.layers[0].keys)

    network.register_forward_hook(watch)
    found = tiny.generate(network, tiny.batch(family), num_beams=3)

    assert torch.equal(found.sequences, expected.sequences)
    assert_close(found.logits, expected.logits)
    assert len(keys) > 1 and all(each is keys[0] for each in keys)

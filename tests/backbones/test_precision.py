"""TF32 is off while a network runs, and the caller's switches are left as they were."""

import pytest
import torch

from tests.backbones import tiny
from tests.backbones.test_answers import items
from uqtool.backbones.generator import load_generator
from uqtool.backbones.precision import without_tf32
from uqtool.tasks.answers.reader import AnswerReader
from uqtool.tasks.answers.rows import Prompting, Question
from uqtool.tasks.tagging.reader import WordReader
from uqtool.tasks.tagging.rows import sentences_in_memory

KERNELS = (torch.backends.cudnn.conv, torch.backends.cudnn.rnn, torch.backends.cuda.matmul)


def switches():
    return [each.fp32_precision for each in KERNELS]


def write(model):
    generator = load_generator(model.spec, model.located, model.runtime)
    generator.settings = {"max_new_tokens": 2}
    generator.token_scores(tiny.TEXTS, generator.generate(tiny.TEXTS))


READERS = {
    "bert": lambda model: tiny.features(model, tiny.TEXTS, cached=False),
    "tagger": lambda model: WordReader(model).features(sentences_in_memory(tiny.TEXTS), "rows"),
    "gpt2": lambda model: AnswerReader(model, Prompting(chat=False, max_new_tokens=2)).features(
        items([Question(each) for each in tiny.TEXTS]), "rows"
    ),
    "t5": write,
}


@pytest.fixture(autouse=True)
def own_switches():
    before = switches()
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = True
    for kernel, precision in zip(KERNELS, before, strict=True):
        kernel.fp32_precision = precision


@pytest.mark.parametrize("name", READERS)
def test_every_reader_runs_its_network_without_tf32(given, name):
    torch.set_float32_matmul_precision("high")
    seen = set()

    def look(module, _):
        if isinstance(module, torch.nn.Linear):
            seen.update(switches())

    with torch.nn.modules.module.register_module_forward_pre_hook(look):
        READERS[name](tiny.extractor(getattr(given, name)))

    assert seen == {"ieee"}
    assert switches() == ["tf32"] * 3 and torch.get_float32_matmul_precision() == "high"


def test_switches_of_the_newer_kind_come_back_after_an_error():
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    torch.backends.cuda.matmul.fp32_precision = "tf32"

    with pytest.raises(KeyError), without_tf32():
        raise KeyError

    assert switches() == ["ieee", "tf32", "tf32"]


def test_passes_that_overlap_keep_it_off_until_the_last_has_ended():
    first, second, before = without_tf32(), without_tf32(), switches()

    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert not torch.backends.cudnn.allow_tf32  # which torch's compiler must be able to read
    second.__exit__(None, None, None)

    assert switches() == before and torch.backends.cudnn.allow_tf32

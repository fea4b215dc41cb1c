import numpy as np
import pytest
import sacrebleu
import torch
from torchmetrics.functional.classification import binary_calibration_error

from uqtool.metrics import generation
from uqtool.metrics.generation import bleu_tokeniser

REFERENCES = ["the cat sat on the old red mat .", "a dog ran to the barn", "it rains a lot in May"]
OUTPUTS = ["the cat sat on the red mat .", "a dog ran to a barn", "in May it rains"]


def test_bleu_from_row_counts_is_sacrebleus_corpus_score():
    frame = {"bleu_counts": generation.bleu_counts(OUTPUTS, REFERENCES)}

    expected = sacrebleu.corpus_bleu(OUTPUTS, [REFERENCES]).score / 100
    assert generation.statistics(frame)["bleu"].value == pytest.approx(expected)


def test_rouge_l_is_the_f_measure_of_the_longest_common_subsequence():
    assert generation.rouge_l(["cats sat down", ""], ["the cat sat", "x"]) == pytest.approx(
        [2 / 3, 0]
    )


def test_token_figures_weigh_every_token_alike():
    generator = np.random.default_rng(0)
    nll, confidence = generator.exponential(2, 500), generator.random(500)
    correct = generator.random(500) < confidence**2
    cuts = [3, 40, 40, 300]
    rows = zip(*(np.split(each, cuts) for each in (nll, confidence, correct)), strict=True)
    scores = [generation.token_scores(*row) for row in rows]

    found = generation.statistics({key: np.stack([s[key] for s in scores]) for key in scores[0]})

    ece = binary_calibration_error(torch.tensor(confidence), torch.tensor(correct), 15)
    assert found["perplexity"].value == pytest.approx(np.exp(nll.mean()))
    assert found["ece"].value == pytest.approx(float(ece), abs=1e-6)


@pytest.mark.parametrize(
    ("text", "reference", "expected"),
    [
        ("Кошка спит дома.", "кошка спит", 0.8),
        ("猫在家睡觉。", "猫睡觉", 0.75),
        ("القط ينام هنا", "القط ينام", 0.8),
        ("बिल्ली घर सोती", "बिल्ली सोती", 0.8),
        ("ねこがねる", "ねこねる", 8 / 9),
        ("Größe zählt", "Grüße zählt", 0.5),
        ("the cats’ “bowls”", "the cat bowl", 1),
    ],
)
def test_rouge_l_reads_every_script(text, reference, expected):
    assert generation.rouge_l([text, text], [reference, text]) == pytest.approx([expected, 1])


@pytest.mark.parametrize(
    ("text", "reference", "tokeniser"),
    [
        ("那只猫在旧垫子上睡觉。", "那只猫在红垫子上睡觉。", "zh"),
        ("猫は古いマットで寝ている", "猫は赤いマットで寝ている", "char"),
        ("кот спит на старом ковре дома", "кот спит на старом ковре", "13a"),
    ],
)
def test_bleu_takes_the_tokeniser_of_the_references_script(text, reference, tokeniser):
    counts = generation.bleu_counts([text], [reference], bleu_tokeniser([reference]))

    expected = sacrebleu.corpus_bleu([text], [[reference]], tokenize=tokeniser).score / 100
    assert generation.corpus_bleu(counts[0]) == pytest.approx(expected) and expected > 0.5

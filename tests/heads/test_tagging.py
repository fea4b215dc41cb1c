from itertools import pairwise, product

import numpy as np
import pytest
import torch
from seqeval import metrics as seqeval

from uqtool.data.schema import TargetSchema
from uqtool.decisions.policy import Rules
from uqtool.heads.base import Linear
from uqtool.heads.baselines import unscaled
from uqtool.heads.predictions import ClassPrediction
from uqtool.tasks.results import objects
from uqtool.tasks.tagging.entities import Scheme
from uqtool.tasks.tagging.head import TagHead
from uqtool.tasks.tagging.prediction import Tagged
from uqtool.tasks.tagging.rows import as_bio
from uqtool.tasks.tagging.task import Tagging

TAGS = ["I-B", "O", "B-A", "B-B", "I-A"]
SCHEME = Scheme.of(TAGS)


def test_viterbi_finds_the_likeliest_of_all_valid_sequences():
    generator = np.random.default_rng(0)
    counts = generator.integers(1, 6, 30)
    log_probs = np.log(generator.dirichlet(np.ones(5), counts.sum()))

    found = np.split(SCHEME.decode(log_probs, counts), counts.cumsum()[:-1])

    for tags, scores in zip(found, np.split(log_probs, counts.cumsum()[:-1]), strict=True):
        valid = [
            each
            for each in product(range(5), repeat=len(scores))
            if all(
                b[0] != "I" or a[2:] == b[2:] for a, b in pairwise(["O", *(TAGS[x] for x in each)])
            )
        ]
        assert tuple(tags) == max(valid, key=lambda x, s=scores: s[range(len(x)), x].sum())


def test_an_entitys_evidence_stops_at_the_end_of_its_sentence():
    chances = np.array([[0, 0.1, 0.9, 0, 0], [0, 0.2, 0, 0, 0.8], [0, 0.1, 0.6, 0, 0.3]]) + 1e-12
    tags = np.array([2, 4, 2])

    for counts, whole in (([3], 0.72 * 0.7), ([2, 1], 0.72)):
        mean, signs = SCHEME.evidence(np.log(chances), tags, np.array(counts))

        assert mean == pytest.approx([0.85, 0.6])
        assert signs[0] == pytest.approx(np.log([2, 0.8 / 0.2, whole / (1 - whole)]))


def test_entity_scores_are_seqevals_even_for_tags_in_iob1():
    generator = np.random.default_rng(0)
    counts = generator.integers(1, 12, 200)
    written = [generator.choice(TAGS, count).tolist() for count in counts]  # I- may open an entity
    truth = objects([np.array([TAGS.index(x) for x in as_bio(each)]) for each in written])
    logits = 2.5 * np.eye(5)[np.concatenate(truth)] + generator.normal(size=(counts.sum(), 5))
    words = ClassPrediction.from_logits(torch.tensor(logits))
    tags = SCHEME.decode(words.log_probs.numpy(), counts)
    head = TagHead.of(unscaled(Linear(weight=torch.eye(5), bias=torch.zeros(5))), 5)
    tagged = Tagged(head, SCHEME, words, torch.arange(200).repeat_interleave(torch.tensor(counts)))
    task = Tagging("tokens", TAGS, TargetSchema(columns=[]))

    found = task.statistics(task.row_scores(tagged, truth, Rules(0.9)))

    said = [[TAGS[x] for x in each] for each in np.split(tags, counts.cumsum()[:-1])]
    for name in ("f1", "precision", "recall"):
        assert 0.3 < found[name].value < 0.99
        assert found[name].value == pytest.approx(getattr(seqeval, f"{name}_score")(written, said))

"""The correction, the window and the widening, against truths that the tests know."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from uqtool.decisions.correction import MEMORIES, Correction, Filters, Units, learn
from uqtool.decisions.held_out import Claims, HeldOut, Truths
from uqtool.decisions.window import latest, sizes_to_try, widened
from uqtool.heads.binary.head import BinaryPrediction
from uqtool.heads.core.hurdle import AmountPrediction
from uqtool.heads.predictions import ClassPrediction, GaussianPrediction


def corrections(batches, fit_rows=1000):
    """Yield the correction after each batch."""
    form, filters = Correction.none_for(batches[0].prediction), None
    for units in batches:
        rows = len(units.targets)
        halves = [units.take(torch.arange(start, rows, 2)) for start in (0, 1)]
        weights = torch.tensor(MEMORIES).double().clamp_max(fit_rows) / rows
        filters, form, _ = learn(
            filters or Filters.start(form, halves, weights), form, halves, rows
        )
        yield form


def followed(batches):
    return list(corrections(batches))[-1]


def classes(rows, seed, scale=1.0, bias=(0, 0, 0)):
    generator = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(rows, 3, generator=generator).double()
    truth = (scale * logits + torch.tensor(bias)).softmax(dim=1)
    labels = truth.multinomial(1, generator=generator)[:, 0]
    return Units(ClassPrediction.from_logits(logits), labels)


def scores(values):
    return HeldOut.of(len(values), None, Truths(np.arange(len(values)), values))


def test_one_batch_of_a_label_gives_the_logistic_regression_on_its_logit():
    generator = np.random.default_rng(0)
    logits = generator.normal(0, 2, (3000, 1))
    truth = generator.logistic(0.5 * logits - 1) > 0
    given = torch.tensor(logits)

    found = followed([Units(BinaryPrediction(given, torch.ones_like(given)), torch.tensor(truth))])

    peer = LogisticRegression(C=1e6).fit(logits, truth[:, 0])
    assert float(found.values[0].exp()) == pytest.approx(peer.coef_.item(), abs=0.02)
    assert float(found.values[1]) == pytest.approx(peer.intercept_.item(), abs=0.03)


def test_a_new_temperature_and_class_mix_are_found_and_then_forgotten():
    shifted = [classes(300, seed, 0.5, (1, 0, -1)) for seed in range(8)]

    history = list(corrections([*shifted, *(classes(300, seed) for seed in range(8, 18))]))

    found, again = history[len(shifted) - 1], history[-1]
    assert float(found.values[0].exp()) == pytest.approx(0.5, abs=0.08)
    assert float(found.values[1] - found.values[3]) == pytest.approx(2, abs=0.3)
    assert again.values.abs().max() < 0.15


@pytest.mark.parametrize("seed", range(3))
def test_without_drift_nothing_is_corrected(seed):
    assert not followed([classes(60, 10 * seed + at) for at in range(6)]).values.any()


def test_numbers_get_a_line_and_a_spread_however_far_they_are_from_zero():
    generator = torch.Generator().manual_seed(0)
    mean = 450 + 20 * torch.randn(2000, 1, generator=generator).double()
    truth = 1.5 * mean - 200 + 6 * torch.randn(2000, 1, generator=generator)
    stated = GaussianPrediction(mean=mean, aleatoric=torch.full_like(mean, 9))

    found = followed([Units(stated, truth)])(stated)

    assert (found.mean - (1.5 * mean - 200)).abs().mean() < 1
    assert float(found.std[0]) == pytest.approx(6, rel=0.1)


def test_an_amount_that_is_often_zero_follows_its_mean():
    generator = np.random.default_rng(0)
    size = torch.tensor(generator.uniform(5, 50, (4000, 1)))
    parts = {"positive": 0.3, "noise": 0.25, "doubt": 0.01, "step": 0.1}
    parts = {name: size.new_tensor(x) for name, x in parts.items()}
    stated = AmountPrediction.of(
        size=size, is_gamma=torch.tensor(True), is_count=torch.tensor(False), **parts
    )
    truth = (
        2
        * size
        * torch.tensor(generator.gamma(4, 0.25, (4000, 1)) * (generator.random((4000, 1)) < 0.3))
    )

    found = followed([Units(stated, truth)])(stated)

    assert float(found.mean.mean() / truth.mean()) == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize(
    "scale", [lambda at: 1.03**at, lambda at: 1 + at % 2, lambda at: 0.5 + 3 * (at // 20 % 2)]
)
def test_the_misses_tend_to_their_target_under_any_drift_even_with_stale_scores(scale):
    generator, widening, held = np.random.default_rng(0), None, []
    usual = scores(np.abs(generator.normal(size=1000)))
    for at in range(100):
        new = np.abs(generator.normal(0, scale(at), 200))
        factor = widening.factor(0.9, is_overall=True) if widening else 1
        held.append((new <= float(usual.quantile(0.9) * factor)).mean())
        widening = widened(widening, usual, scores(new), 0.9)

    assert np.mean(held) == pytest.approx(0.9 - float(widening.log_factor) / 50, abs=1e-9)
    assert np.mean(held) == pytest.approx(0.9, abs=6 / len(held))  # the manual's bound


def test_narrowing_holds_only_for_the_coverage_that_it_followed():
    usual = scores(np.linspace(0, 1, 200))

    widening = widened(None, usual, scores(np.zeros(200)), 0.9)

    assert widening.factor(0.9, is_overall=True) < 1
    assert widening.factor(0.99, is_overall=True) == widening.factor(0.9, is_overall=False) == 1


@pytest.mark.parametrize(
    ("scales", "kept"), [((1, 1, 1), 1900), ((1, 3, 3), 600), ((1, 1, 3), 300)]
)
def test_the_window_starts_at_the_last_change(scales, kept):
    generator = np.random.default_rng(0)
    held_out = scores(np.abs(generator.normal(size=1000)))
    for number, scale in enumerate(scales, start=1):
        held_out = held_out.followed_by(scores(np.abs(generator.normal(0, scale, 300))), number)

    assert next(sizes_to_try(held_out, 200)) == kept


def test_joining_and_cutting_keep_each_rows_claims_and_truths_together():
    def rows(marks, groups):
        row = np.repeat(np.arange(len(marks)), np.arange(len(marks)) + 1)
        values = np.array(marks)[row]
        return HeldOut.of(
            len(marks), Claims(row, values, values > 0.5), Truths(row, values), groups
        )

    joined = rows([0.1, 0.9], None).followed_by(rows([0.7, 0.2, 0.4], np.array([5, 5, 8])), 1)
    cut = joined.take(latest(joined.updates, 3))

    assert (joined.rows, len(joined.groups.unique()), cut.rows) == (5, 4, 3)
    assert sorted(cut.confidence.tolist()) == [0.2, 0.2, 0.4, 0.4, 0.4, 0.7]
    assert cut.confidence.equal(cut.nonconformity[:, 0]) and cut.claim_rows.equal(cut.truth_rows)
    assert len(cut.groups[cut.claim_rows[cut.confidence != 0.4]].unique()) == 1

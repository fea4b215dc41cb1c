import numpy as np
import pytest
from scipy.special import expit
from sklearn import metrics

from uqtool.metrics import classification
from uqtool.tasks.answers.grading import is_right


def test_the_figures_of_several_labels_are_scikit_learns():
    generator = np.random.default_rng(0)
    logits = generator.normal(-1, 2, (500, 6))
    truth, chances = generator.random((500, 6)) < expit(0.6 * logits), expit(logits)
    pairs = list(zip(truth.T, chances.T, strict=True))

    frame = {"probabilities": chances, "truth": truth} | classification.losses(logits, truth)
    found = {name: each.value for name, each in classification.label_statistics(frame).items()}

    gaps = [np.abs(np.bincount((p * 15).astype(int), y - p)).sum() / 500 for y, p in pairs]
    assert found == pytest.approx(
        {
            "nll": sum(metrics.log_loss(*each) for each in pairs),
            "brier": sum(metrics.brier_score_loss(*each) for each in pairs),
            "ece": np.mean(gaps),
            "average_precision": metrics.average_precision_score(truth, chances),
            "f1": metrics.f1_score(truth, chances > 0.5, average="macro"),
            "micro_f1": metrics.f1_score(truth, chances > 0.5, average="micro"),
            "precision": metrics.precision_score(truth, chances > 0.5, average="micro"),
        }
    )


@pytest.mark.parametrize(
    ("answer", "reference", "rules"),
    [
        ("The Eiffel Tower.", "eiffel tower", "contains exact f1"),
        ("It is in Paris, France", "Paris", "contains"),
        ("Barack Obama", "President Barack Obama", "f1"),
        ("Parisian", "Paris", ""),
        ("1,000", "1000", "contains exact f1"),
        ("3.5", "35", ""),
        ("3.5", "5", ""),
        ("-5", "5", ""),
        ("the U.S.", "US", "contains exact f1"),
        ("It is a cat", "A", ""),
        ("A.", "A", "contains exact f1"),
        ("是北京市的一个区域", "北京", "contains"),
        ("", "?", ""),
    ],
)
def test_grades(answer, reference, rules):
    found = [x for x in ("contains", "exact", "f1") if is_right(answer, ["other", reference], x)]

    assert found == rules.split()

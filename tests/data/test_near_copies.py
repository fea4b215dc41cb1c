import numpy as np
import pytest
import torch
from sklearn import datasets

from uqtool.data.copies import near_copies
from uqtool.data.relations import linked


def found(x, classes=None, *, tabular=True):
    x = np.asarray(x, float)
    distinct = np.sort(np.unique(x, axis=0, return_index=True)[1])
    share, pairs = near_copies(torch.tensor(x).chunk(2), distinct, classes, tabular=tabular)
    return share, pairs if pairs is None else linked(len(x), [pairs])


def jittered(width, each, jitter):
    generator = np.random.default_rng(0)
    source = np.arange(600) // each
    noise = jitter * generator.normal(size=(600, width))
    return generator.normal(size=(600, width))[source] + noise, source


@pytest.mark.parametrize(
    ("width", "each", "jitter"), [(6, 6, 0.01), (20, 2, 0.1), (20, 30, 0.1), (512, 4, 0.5)]
)
def test_the_groups_are_the_sources_of_the_rows(width, each, jitter):
    x, source = jittered(width, each, jitter)

    share, groups = found(x * np.logspace(-3, 3, width))

    assert share > 0.9 and groups.tolist() == source.tolist()


def test_a_few_near_copies_among_independent_rows_are_grouped():
    x, _ = jittered(30, 1, 0)
    x[:40] = x[40:80] + 0.02 * x[:40]

    groups = found(x)[1]

    assert (groups[:40] == groups[40:80]).all() and groups.max() + 1 == 560


INDEPENDENT = {
    "one column": lambda g: g.normal(size=(500, 1)),
    "two columns": lambda g: g.normal(size=(500, 2)),
    "wide": lambda g: g.normal(size=(300, 400)),
    "heavy tails": lambda g: g.lognormal(0, 2, size=(500, 5)),
    "counts": lambda g: g.poisson(1, size=(500, 6)),
    "categories and a number": lambda g: np.hstack(
        [*(np.eye(4)[g.integers(4, size=500)] for _ in range(3)), g.normal(size=(500, 1))]
    ),
    "breast cancer": lambda g: datasets.load_breast_cancer().data,
    "digits": lambda g: datasets.load_digits().data,
}


@pytest.mark.parametrize("kind", INDEPENDENT)
def test_independent_rows_raise_no_alarm(kind):
    assert found(INDEPENDENT[kind](np.random.default_rng(0))) == (0, None)


def test_tight_classes_are_not_near_copies():
    x, classes = jittered(32, 10, 0.1)

    assert found(x, classes, tabular=False) == (0, None)


def test_past_the_limit_they_are_counted_and_not_grouped(monkeypatch):
    monkeypatch.setattr("uqtool.data.copies.MOST_ROWS", 500)

    share, groups = found(jittered(20, 3, 0.05)[0])

    assert share > 0.9 and groups is None

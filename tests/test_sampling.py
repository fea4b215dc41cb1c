import numpy as np
import pytest

from uqtool.sampling import Relations, folds, sample, split, strata_of_numbers

SORTED = np.repeat([0, 1, 2], [700, 290, 10])


@pytest.mark.parametrize("count", [100, 333, 999])
def test_a_sample_of_sorted_rows_keeps_the_proportions(count):
    rows = sample(SORTED, count, seed=0)
    assert len(rows) == count
    assert (np.diff(rows) > 0).all()
    np.testing.assert_allclose(
        np.bincount(SORTED[rows]), np.bincount(SORTED) * count / 1000, atol=2
    )


def test_the_smallest_sample_has_every_class():
    assert SORTED[sample(SORTED, 3, seed=0, every_class=True)].tolist() == [0, 1, 2]


@pytest.mark.parametrize("count", [None, 1000, 2000])
def test_no_limit_keeps_every_row(count):
    assert sample(SORTED, count, seed=0).tolist() == list(range(1000))


def test_a_sample_depends_on_the_seed_and_not_on_the_labels_spelling():
    rows = sample(SORTED, 50, seed=1).tolist()
    assert sample(["zyx"[each] for each in SORTED], 50, seed=1).tolist() == rows
    assert sample(SORTED, 50, seed=2).tolist() != rows


@pytest.mark.parametrize("seed", range(3))
def test_a_split_is_stratified(seed):
    kept, held_out = split(SORTED, 200, seed)
    assert sorted([*kept, *held_out]) == list(range(1000))
    np.testing.assert_allclose(np.bincount(SORTED[held_out]), [140, 58, 2], atol=1)


def test_classes_of_one_row_are_held_out_as_often_as_other_rows():
    strata = np.append(SORTED, np.arange(3, 503))
    assert (split(strata, 300, seed=0)[1] >= 1000).sum() == pytest.approx(100, abs=25)


def test_a_sample_of_numbers_covers_their_range():
    values = np.arange(1000.0) ** 3
    assert (sample(strata_of_numbers(values), 10, seed=0) // 100).tolist() == list(range(10))


def random_rows(seed):
    """Return classes, groups of very unequal size, and times with many ties."""
    generator = np.random.default_rng(seed)
    groups = generator.permutation(np.repeat(np.arange(60), generator.geometric(0.2, 60)))
    times = groups + generator.integers(8, size=len(groups)).astype(float)
    return generator.integers(3, size=len(groups)), groups, times


@pytest.mark.parametrize("seed", range(10))
def test_no_split_or_fold_divides_a_group(seed):
    strata, groups, _ = random_rows(seed)

    found = folds(strata, 5, seed, Relations(groups))
    single = split(strata, 60, seed, Relations(groups))

    for kept, held_out in [*found, single]:
        assert not set(groups[kept]) & set(groups[held_out])
        assert len(kept) + len(held_out) == len(groups)
    assert sorted(np.concatenate([held_out for _, held_out in found])) == list(range(len(groups)))
    assert abs(len(single[1]) - 60) <= np.bincount(groups).max() / 2


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_rows_held_out_in_time_are_later_than_every_row_kept(seed, grouped):
    strata, groups, times = random_rows(seed)
    relations = Relations(groups if grouped else None, times)

    found = [*folds(strata, 4, seed, relations), split(strata, 60, seed, relations)]

    assert len(found) == 5
    for kept, held_out in found:
        assert times[kept].max() < times[held_out].min()
        assert not grouped or not set(groups[kept]) & set(groups[held_out])


def test_a_huge_group_is_fitted_on_and_does_not_become_the_test_rows():
    groups = np.append(np.zeros(400, int), np.arange(1, 601))
    for seed in range(10):
        assert 0 not in groups[split(np.zeros(1000), 200, seed, Relations(groups))[1]]

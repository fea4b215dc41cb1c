import numpy as np
import pytest

from benchmarks.structured_promises import broken_and_answered, claims, held_share, truths
from uqtool.decisions.held_out import HeldOut


@pytest.mark.parametrize("most", [1, 8])
def test_the_target_error_holds_though_a_rows_claims_err_together(most):
    broken, answered = broken_and_answered(60, most)

    assert broken <= 0.12 and answered > 0.15  # 0.05, within its sampling error


@pytest.mark.parametrize("most", [1, 4])
def test_sets_hold_the_promised_share_and_little_more(most):
    assert 0.895 <= held_share(200, most) <= 0.925


def test_the_threshold_is_the_lowest_that_meets_the_bound():
    generator = np.random.default_rng(0)
    some = truths(generator, 50, 4)

    found = HeldOut.of(50, claims(generator, 50, 1), some).quantile(0.8).item()

    def risk(limit):
        return (
            sum((some.nonconformity[some.row == row] > limit).mean() for row in range(50)) + 1
        ) / 51

    assert found == min(each for each in some.nonconformity if risk(each) <= 0.2 + 1e-12)

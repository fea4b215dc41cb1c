import json
import math

import numpy as np
import pytest

from uqtool.errors import InputError
from uqtool.fitting.nvib.search import search
from uqtool.nvib import GROUPS, Setting, Tau, Taus


def solve(settings):
    """Stand in for a model on which tau_alpha is minus the log of the prior mass."""
    return Taus.of(
        {
            group: Tau(-math.log(each.prior_mass) if each.prior_mass else math.inf, each.tau_sigma)
            for group, each in settings.items()
        }
    )


class Bowl:
    """Losses that grow with the distance from `optimum`, plus noise by row and by taus."""

    def __init__(self, optimum, noise=0.02, rows=200, seed=0):
        self.optimum, self.noise, self.rows, self.seed = optimum, noise, rows, seed
        self.calls = []

    def __call__(self, taus, indices):
        self.calls.append((taus, indices))
        distance = sum(
            10 * (math.exp(-taus[group].alpha) - best.prior_mass) ** 2
            + (taus[group].sigma - best.tau_sigma) ** 2
            for group, best in self.optimum.items()
        )
        difficulty = np.random.default_rng(self.seed).normal(size=self.rows)
        noise = np.random.default_rng([self.seed, *repr(taus).encode()]).normal(size=self.rows)
        return (distance + difficulty + self.noise * noise)[indices]


ONE_GROUP = {"encoder": Setting(0.2, 0.75)}
THREE_GROUPS = {
    "encoder": Setting(0.0, 0.75),
    "cross": Setting(0.2, 0.5),
    "decoder": Setting(0.1, 0.0),
}


def run(score, groups=GROUPS, rows=200, **options):
    return search(score, solve, groups=groups, rows=rows, **options)


@pytest.mark.parametrize(("optimum", "trials"), [(ONE_GROUP, 20), (THREE_GROUPS, 30)])
def test_a_planted_optimum_is_found(optimum, trials):
    reported = []
    result = run(Bowl(optimum), groups=list(optimum), trials=trials, progress=reported.append)

    assert result.taus == solve(optimum)
    assert result.trials[result.best_trial].settings == optimum
    assert result.confirmation.gain > result.confirmation.gain_at_least > 0
    assert reported == result.trials and len(reported) == trials + 1
    assert json.loads(json.dumps(result.to_json(), allow_nan=False))["confirmation"]["confirmed"]


def test_pure_noise_gives_identity_as_often_as_the_confidence_says():
    results = [run(Bowl({}, noise=1, seed=seed), trials=10, seed=seed) for seed in range(60)]
    assert sum(result.best_trial > 0 for result in results) > 45
    # At 10% a search, 12 or more of 60 would happen by chance about once in 70 suites.
    assert sum(not result.taus.is_identity for result in results) < 12


def test_identity_wins_when_everything_else_is_worse_or_the_same():
    for score in (Bowl(dict.fromkeys(GROUPS, Setting()), noise=0), Bowl({}, noise=0)):
        result = run(score)
        assert result.taus.is_identity and result.confirmation is None


def test_a_gain_on_the_choosing_rows_alone_is_rejected():
    bowl = Bowl(THREE_GROUPS)
    run(bowl)
    unused = bowl.calls[-1][1]
    assert len(unused) == 100
    assert not {row for _, rows in bowl.calls[:-2] for row in rows} & set(unused)

    result = run(lambda taus, rows: bowl(taus, rows) * np.where(np.isin(rows, unused), -1, 1))

    assert result.best_trial > 0 and result.confirmation.gain < 0
    assert result.taus.is_identity


def test_poor_trials_stop_early_and_most_share_an_encoder():
    bowl = Bowl(THREE_GROUPS)
    result = run(bowl, trials=30)
    dropped = [trial for trial in result.trials if trial.outcome == "dropped"]
    assert len(dropped) >= 15 and all(trial.rows < 100 for trial in dropped)
    assert len({taus.encoder for taus, _ in bowl.calls}) <= 12
    assert len({tuple(rows) for _, rows in bowl.calls}) == 4


def test_a_corpus_level_loss_is_reduced_from_statistics():
    bowl = Bowl(ONE_GROUP)

    def errors_and_lengths(taus, rows):
        return np.stack([5 + bowl(taus, rows), 1 + np.array(rows) % 7], axis=1)

    result = run(
        errors_and_lengths, groups=["encoder"], reduce=lambda x: x[:, 0].sum() / x[:, 1].sum()
    )
    assert result.taus == solve(ONE_GROUP)


def test_a_trial_that_is_not_finite_is_dropped():
    bowl = Bowl(ONE_GROUP)

    def score(taus, rows):
        return bowl(taus, rows) * (math.nan if taus.encoder.sigma >= 1 else 1)

    result = run(score, groups=["encoder"])
    assert result.taus == solve(ONE_GROUP)
    assert {trial.outcome for trial in result.trials if trial.loss is None} == {"dropped"}
    json.dumps(result.to_json(), allow_nan=False)


def test_a_search_ends_when_the_ladders_are_used_up():
    assert len(run(Bowl(ONE_GROUP), groups=["encoder"], trials=500).trials) == 6 * 7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": 19}, "at least 20"),
        ({"trials": 0}, "nothing to try"),
        ({"groups": ["self"]}, "no attention group"),
        ({"confidence": 95}, "confidence"),
        ({"score": lambda taus, rows: 0.5}, "one entry a row"),
        ({"score": lambda taus, rows: [math.nan] * len(rows)}, "not finite"),
    ],
)
def test_unusable_arguments_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        run(**{"score": Bowl(ONE_GROUP)} | options)

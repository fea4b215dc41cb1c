import math

import pytest

from uqtool.commands.run import parse
from uqtool.errors import InputError
from uqtool.heads.registry import find_fitter
from uqtool.options.heads import HeadSettings, check_settings


@pytest.mark.parametrize(
    ("head", "task", "settings", "message"),
    [
        ("vbl", None, {}, "--head is 'vbl', but it must be 'vbll'"),
        ("vbll", None, {"hidden": "deep"}, "--hidden is 'deep', but it must be 'auto'"),
        ("vbll", None, {"hidden_units": 2.5}, "integer"),
        ("vbll", None, {"hidden_units": True}, "must be a number"),
        ("vc", None, {"vc_beta": math.nan}, "finite number"),
        ("diffusion", None, {"diffusion_steps": 0}, "at least 1"),
        ("diffusion", None, {"weight_samples": 2}, "too few"),
        ("vc", None, {"latent_width": 1}, "2 or more"),
        ("laplace", None, {"guides": 3}, "--guides has no effect on --head laplace"),
        ("vbll", "classification", {"noise": "student-t"}, "--noise is for regression"),
        ("vbll", "classification", {"hidden": "trained"}, "--hidden trained is for regression"),
        ("vbll", None, {"hidden": "none", "max_steps": 5}, "--max-steps has no effect"),
        ("vbll", None, {"hidden": "random", "prior_centre": "checkpoint"}, "needs a linear head"),
        ("vc", None, {"vc_objective": "softmax", "vc_beta": 1}, "--vc-beta has no effect"),
    ],
)
def test_a_bad_or_idle_setting_is_refused_by_its_option(head, task, settings, message):
    with pytest.raises(InputError, match=message):
        parse("fit-head", {"data": "rows.csv", "head": head, "task": task, **settings})


def test_auto_takes_the_settings_of_any_candidate_for_its_task():
    check_settings("auto", "regression", HeadSettings(guides=3, hidden="random"))

    with pytest.raises(InputError, match="--vc-beta is for classification"):
        check_settings("auto", "regression", HeadSettings(vc_beta=1))


def test_a_head_that_cannot_do_the_task_names_those_that_can():
    with pytest.raises(InputError, match=r"vc cannot do regression\. Use one of: vbll, diffusion"):
        find_fitter("vc", "regression")

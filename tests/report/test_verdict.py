import pytest

from tests.metrics.simulated import frame_of, model
from uqtool.metrics.classification import statistics
from uqtool.metrics.summary import summarise
from uqtool.report.verdict import verdict


def report_of(**scales):
    logits, labels = model(2000, seed=0)
    return report_on({name: frame_of(scale * logits, labels) for name, scale in scales.items()})


def report_on(frames):
    models, differences = summarise(frames, statistics, 0)
    method = {"name": "vbll", "details": {}}
    about = {"task": "classification", "rows": 2000, "original": "checkpoint", "warnings": []}
    about["commonest_class"] = {"name": "a", "share": 0.1}
    return about | {"method": method, "models": models, "differences": differences}


@pytest.mark.parametrize(
    ("fitted", "temperature", "outcome", "words"),
    [
        (1, 2, "better", "is better than the original model and temperature scaling"),
        (1, 1.001, "indistinguishable", "and indistinguishable from temperature scaling"),
        (2, 1, "worse", "is worse than temperature scaling, and better than the original"),
    ],
)
def test_the_weakest_comparison_decides(fitted, temperature, outcome, words):
    found = verdict(report_of(fitted=fitted, original=3, temperature=temperature), "nll")

    assert found["outcome"] == outcome and words in found["headline"]


@pytest.mark.parametrize(
    ("nll", "gain", "outcome"),
    [
        (0.5, 0.0009, "indistinguishable"),
        (0.5, -0.0009, "indistinguishable"),
        (0.5, 0.0011, "better"),  # over 0.001 nats
        (0.5, -0.0011, "worse"),
        (0.05, 0.0009, "better"),  # over 1%
    ],
)
def test_a_sure_but_negligible_difference_in_nll_is_none(nll, gain, outcome):
    frame = frame_of(*model(200, seed=0))
    losses = nll * frame["nll"] / frame["nll"].mean()
    report = report_on(
        {"fitted": frame | {"nll": losses - gain}, "original": frame | {"nll": losses}}
    )

    found, difference = verdict(report, "nll"), report["differences"]["original"]["nll"]

    assert difference["low"] * difference["high"] > 0
    assert found["outcome"] == outcome
    assert ("but only just" in found["findings"][0]) == (outcome == "indistinguishable")


def test_a_baseline_that_wins_is_named_with_what_to_try():
    found = verdict(report_of(fitted=2, original=3, temperature=1), "nll")

    assert (
        "temperature beats it" in found["findings"][1] and "measurably off" in found["findings"][3]
    )
    assert "--head auto" in found["next"][0]


def test_a_gate_that_did_not_pass_comes_first():
    gates = [{"status": "pass"}, {"status": "too-few-rows"}]

    found = verdict(report_of(fitted=1, original=3, temperature=2) | {"gates": gates}, "nll")

    assert found["headline"].startswith("Do not ship yet: 1 of 2 gates")


@pytest.mark.parametrize(("original", "advised"), [(1.001, True), (1, False)])
def test_more_test_rows_are_advised_only_where_the_models_differ(original, advised):
    found = verdict(report_of(fitted=1, original=original) | {"rows": 200}, "nll")

    assert found["outcome"] == "indistinguishable"
    assert any("Score more rows" in each for each in found["next"]) == advised


@pytest.mark.parametrize(("metric", "advised"), [("rouge_l", True), ("nll", False)])
def test_a_fruitless_search_by_overlap_points_to_nll(metric, advised):
    method = {"name": "nvib", "details": {"search": {}}, "settings": {"metric": metric}}
    nvib = {"taus": {"encoder": {"tau_alpha": None, "tau_sigma": 0}}}

    found = verdict(report_of(fitted=1, original=1) | {"method": method, "nvib": nvib}, "nll")

    assert any("--metric nll" in each for each in found["next"]) == advised


@pytest.mark.parametrize(("fitted", "words"), [(1, "better"), (9, "original beats it")])
def test_a_summarisers_nll_is_named_where_it_differs(fitted, words):
    report = report_of(fitted=fitted, original=3) | {"task": "summarisation"}
    for figures in (*report["models"].values(), report["differences"]["original"]):
        figures["rouge_l"] = figures.pop("accuracy")

    overlap, nll, *_ = verdict(report, "rouge_l")["findings"]

    assert overlap.startswith("ROUGE-L") and nll.startswith("NLL") and words in nll


def test_damaged_inputs_are_summed_up_without_the_clean_ones():
    report = report_of(fitted=1, original=2, temperature=1)
    for name, values in {"fitted": (9, 1, 2), "temperature": (9, 3, 4)}.items():
        levels = {str(level): {"nll": {"value": x}} for level, x in enumerate(values)}
        report["models"][name]["corruption"] = {"typos": levels}

    assert "1.500 against temperature's 3.500" in verdict(report, "nll")["findings"][-1]


@pytest.mark.parametrize("metric", ["accuracy", "f1"])
def test_a_significant_loss_is_in_the_headline_beside_a_gain_in_nll(metric):
    report = report_of(fitted=1, original=3, temperature=2)
    for name, value in (("fitted", 0.758), ("original", 0.803), ("temperature", 0.803)):
        report["models"][name][metric] = report["models"][name]["accuracy"] | {"value": value}
    loss = {"value": -0.045, "low": -0.07, "high": -0.02, "outcome": "worse"}
    report["differences"]["original"][metric] = loss

    found = verdict(report, "nll")

    assert found["outcome"] == "mixed"
    assert "significantly worse: 0.758, against 0.803 for the original model" in found["headline"]


@pytest.mark.parametrize("own_split", [True, False])
def test_rows_of_uqtools_own_random_split_are_never_said_to_differ(own_split):
    report = report_of(fitted=1, original=3) | {"run": {"own_split": own_split}}
    report["models"]["fitted"]["coverage"] = {"value": 0.85, "low": 0.83, "high": 0.87}

    found = verdict(report | {"decisions": {"coverage": 0.9}}, "nll")

    assert any("differ from the fitting rows" in each for each in found["next"]) != own_split

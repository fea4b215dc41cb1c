import pytest
import torch

from benchmarks.heads_scale import Source
from uqtool.heads.base import FitData
from uqtool.heads.baselines import fit_temperature
from uqtool.heads.core import solvers as sweeps
from uqtool.heads.vbll.fit import fit_vbll


@pytest.mark.parametrize("fit", [fit_vbll, fit_temperature])
def test_sweeps_over_rows_sorted_by_class_come_within_a_percent_of_the_exact_solver(
    monkeypatch, fit
):
    source, generator = Source(48, 20), torch.Generator().manual_seed(0)
    labels = torch.arange(3000) // 150
    features, new = (source.features(labels, generator) for _ in range(2))
    data = FitData(task="classification", features=features, targets=labels, classes=20)
    exact = fit(data).head(new).nll(labels).mean()
    monkeypatch.setattr(sweeps, "is_huge", lambda _: True)

    found = fit(data).head(new).nll(labels).mean()

    assert exact != found < 1.01 * exact

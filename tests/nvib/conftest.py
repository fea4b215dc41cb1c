import pytest
import torch

from uqtool.nvib import attention


@pytest.fixture(params=["log-sum-exp", "extra channels"])
def kernel(request, monkeypatch):
    """Run a test on the CPU's route, then on the one that every other device takes."""
    if request.param == "extra channels":
        monkeypatch.setattr(attention, "_CPU_KERNEL", None)


@pytest.fixture(autouse=True)
def masks_that_fit_float32(request, monkeypatch):
    """These take their softmax in float32, where a float64 model's mask would give NaN."""
    family = getattr(request.node, "callspec", None) and request.node.callspec.params.get("family")
    if family in ("bloom", "mpt", "gemma2"):
        finfo = torch.finfo
        monkeypatch.setattr(torch, "finfo", lambda x: finfo(x if x.itemsize < 8 else torch.float32))

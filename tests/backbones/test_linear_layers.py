import pytest
import torch
from torch import nn

from uqtool.backbones.loading import linear_layers

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(params=[True, False], ids=["bias", "no bias"])
def layer(request, monkeypatch):
    monkeypatch.setattr(linear_layers, "is_onednn_faster", lambda: True)
    torch.manual_seed(0)
    linear_layers.speed_up_linear_layers(found := nn.Linear(256, 300, bias=request.param))
    return found


def kernels(run):
    with torch.autograd.profiler.profile() as profile:
        run()
    return {each.name for each in profile.function_events}


@torch.no_grad()
def test_onednn_gives_the_product_in_float64_to_rounding(layer):
    x = torch.randn(256, 3, 7).permute(1, 2, 0)  # not contiguous
    expected = x.double() @ layer.weight.double().T + (0 if layer.bias is None else layer.bias)

    torch.testing.assert_close(layer(x), expected.float())
    assert "mkldnn::_linear_pointwise" in kernels(lambda: layer(x))


def test_gradients_other_precisions_and_traces_keep_the_default_kernel(layer):
    x = torch.randn(20, 256, requires_grad=True)

    layer(x).sum().backward()

    torch.testing.assert_close(x.grad, layer.weight.sum(dim=0).expand(20, -1))
    with torch.no_grad():
        assert "mkldnn" not in str(torch.export.export(layer, (x.detach(),)).graph)
        with torch.autocast("cpu"):
            assert layer(x).dtype == torch.bfloat16
        assert layer.double()(x.double()).dtype == torch.float64

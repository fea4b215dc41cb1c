import pytest
import torch
from torch import nn

from tests.backbones import tiny
from uqtool.backbones.backbone import Backbone
from uqtool.backbones.loading.convolutions import speed_up_convolutions
from uqtool.backbones.loading.entry import placed
from uqtool.backbones.preprocessing import TensorPreprocessor
from uqtool.backbones.spec import Runtime


class Network(nn.Module):
    def __init__(self, quirk):
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Conv2d(4, 4, 3) for _ in range(3))
        self.norm, self.quirk = nn.BatchNorm2d(4), quirk
        self.norm.running_var.fill_(0.3)

    def forward(self, x):
        raw = self.convolutions[0](x)
        x = self.norm(raw) + raw * (self.quirk == "reads the output twice")
        x = self.convolutions[2](self.convolutions[1](x))
        return x.view(len(x), -1) if self.quirk == "needs channels first" else x.flatten(1)


@pytest.mark.parametrize("quirk", [None, "reads the output twice", "needs channels first"])
def test_each_change_is_kept_only_where_the_features_stay(quirk):
    network, x = tiny.randomise(Network(quirk)), torch.randn(3, 4, 9, 9)
    preprocessor = TensorPreprocessor(settings={}, example=x[0])
    expected = network(x)

    speed_up_convolutions(
        Backbone(network, preprocessor, lambda b: network(b[""]), architecture=""), []
    )

    tiny.assert_same(network(x), expected)
    assert ("forward" in vars(network.norm)) == (quirk != "reads the output twice")
    assert network.convolutions[1].weight.is_contiguous() == (quirk == "needs channels first")


def test_a_quantised_model_is_neither_cast_nor_moved():
    network = nn.Linear(2, 2)
    network.is_quantized = True

    assert placed(network, Runtime(dtype="bfloat16", device="meta")).weight.dtype == torch.float32

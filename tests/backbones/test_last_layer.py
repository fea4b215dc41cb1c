"""Finding the last layer of networks that no table could list, and the checks on it."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

from tests.backbones import tiny
from uqtool.backbones.backbone import Backbone
from uqtool.backbones.loading.examination import examine
from uqtool.backbones.precision import round_weights
from uqtool.backbones.preprocessing import TensorPreprocessor
from uqtool.errors import InputError

ROWS = torch.randn(4, 6, 5, 5, generator=torch.Generator().manual_seed(0))


def backbone(forward, **layers):
    torch.manual_seed(0)
    network = tiny.randomise(nn.ModuleDict(layers))
    preprocessor = TensorPreprocessor(settings={}, example=ROWS[0])
    return Backbone(
        network, preprocessor, lambda batch: forward(network, batch[""]), architecture="Net"
    )


def pooled(x):
    return x.mean(dim=(2, 3))


@pytest.mark.parametrize(
    ("forward", "head"),
    [
        (lambda net, x: net.head(pooled(x)), nn.Linear(6, 3, bias=False)),
        (lambda net, x: pooled(net.head(x)), nn.Conv2d(6, 3, 1)),
        (lambda net, x: (net.head(pooled(x)), net.aside(pooled(x)))[0], nn.Linear(6, 3)),
    ],
    ids=["no bias", "pooled after a convolution", "another head runs later"],
)
def test_the_layer_that_makes_the_logits_is_found(forward, head):
    model = backbone(forward, head=head, aside=nn.Linear(6, 3))
    model.require_head()

    features = model(model.prepare(ROWS)).last
    assert_close(features, pooled(ROWS))
    assert_close(
        features @ model.own_head.weight.T + model.own_head.bias, forward(model.network, ROWS)
    )


@pytest.mark.parametrize("after", [lambda z: z.softmax(dim=1), lambda z: z / 2])
def test_logits_that_no_linear_layer_makes_are_refused(after):
    model = backbone(lambda net, x: after(net.head(pooled(x))), head=nn.Linear(6, 3))
    with pytest.raises(InputError, match="No linear layer of Net"):
        model.require_head()


def test_a_head_that_fails_only_on_real_rows_is_caught():
    model = backbone(lambda net, x: net.head(pooled(x)).clamp(-5, 5), head=nn.Linear(6, 3))
    model.require_head()
    model.check_logits(ROWS)
    with pytest.raises(InputError, match="miss its logits"):
        model.check_logits(1000 * ROWS)


def test_the_logits_are_checked_before_any_features_are_returned(folder):
    tiny.save(folder, "bert")
    model = tiny.extractor(folder)
    model.backbone.network.classifier.register_forward_hook(lambda _, inputs, logits: 2 * logits)
    with pytest.raises(InputError, match="miss its logits"):
        tiny.features(model, tiny.TEXTS)


def test_a_network_that_is_random_in_eval_mode_is_refused():
    model = backbone(lambda net, x: nn.functional.dropout(x).flatten(1))
    with pytest.raises(InputError, match="different features each time"):
        examine(model, "image")


@pytest.mark.parametrize(("layer", "inputs"), [(nn.Linear(400, 3), 1), (Conv1D(3, 400), 0)])
def test_int8_rounds_each_output_on_its_own_scale(layer, inputs):
    scales = torch.tensor([1e-3, 1.0, 0.0]).unsqueeze(inputs)
    before = scales * torch.randn(layer.weight.shape, generator=torch.Generator().manual_seed(0))
    layer.weight.data = before.clone()

    round_weights(layer, "int8")

    step = before.abs().amax(dim=inputs, keepdim=True) / 127
    assert ((layer.weight - before).abs() <= 0.501 * step).all()
    assert all(len(each.unique()) <= 255 for each in layer.weight.unbind(1 - inputs))

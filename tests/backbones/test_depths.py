import numpy as np
import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

from tests.backbones import tiny
from uqtool.backbones import depths
from uqtool.backbones.depths import Tap, plan_taps, pool, relocated
from uqtool.backbones.stages import Stage, find_stages
from uqtool.data.inputs import items_in_memory
from uqtool.errors import InputError

NARROW_SWIN = {"embed_dim": 12, "depths": (2, 2, 2, 2), "num_heads": (1, 1, 2, 2)}


class Odd(nn.Module):
    """No name or container here says what is a block. One module runs twice, one is bypassed."""

    def __init__(self):
        super().__init__()
        self.z, self.twice, self.bypassed, self.a = (nn.Conv2d(n, 6, 1) for n in (3, 6, 6, 6))

    def forward(self, x):
        x = self.twice(self.twice(self.z(x)))
        return self.a(x + self.bypassed(x)).mean(dim=(2, 3))


def trunk_of(network, size):
    network.eval().requires_grad_(False)
    return find_stages(network, lambda: network(torch.randn(3, 3, size, size)), 3)


def tapped(folder, **options):
    model = tiny.extractor(folder, **options)
    model.tap(plan_taps(model.info.stages, model.located.modality))
    return model


def depths_of(model, rows, **options):
    items = items_in_memory(rows, model.located.modality)
    return model.features(items, "rows", **options).layers["depths"]


def test_the_trunk_is_what_nothing_bypasses():
    found = [each[:2] for each in trunk_of(Odd(), 5)]

    assert found == [("z", 1), ("twice", 1), ("twice", 2), ("a", 1)]


def test_a_resnets_trunk_is_its_stem_and_its_blocks():
    stages = trunk_of(timm.create_model("resnet18"), 64)

    assert [each.shape[-1] for each in stages] == [64, 64, 64, 128, 128, 256, 256, 512, 512]


@pytest.mark.parametrize(("name", "options", "size", "widths"), [
    ("test_convnext", {}, 64, {24, 32, 48, 64}),
    ("swin_tiny_patch4_window7_224", NARROW_SWIN, 224, {12, 24, 48, 96, 192}),
    ("test_vit", {}, 160, {64}),
])  # fmt: skip
def test_channels_are_found_on_whichever_axis(name, options, size, widths):
    stages = trunk_of(timm.create_model(name, **options), size)

    assert {each.shape[-1] for each in stages} == widths


def test_each_statistic_is_what_its_name_says():
    x = torch.randn(2, 8, 8, 5, generator=torch.Generator().manual_seed(0))
    place = {"station": 0, "stations": 2, "module": "", "channels": 5}
    taps = [Tap(**place, statistic=each) for each in ("mean", "spread", "grid", "covariance")]

    mean, spread, grid, covariance = (each[1].numpy() for each in pool(x, None, taps))

    image = x[1].numpy()
    upper = np.cov(image.reshape(64, 5).T, bias=True)[np.triu_indices(5)]
    np.testing.assert_allclose(mean, image.mean(axis=(0, 1)), atol=1e-6)
    np.testing.assert_allclose(spread, image.std(axis=(0, 1)), atol=1e-6)
    np.testing.assert_allclose(grid, image.reshape(4, 2, 4, 2, 5).mean((1, 3)).ravel(), atol=1e-6)
    np.testing.assert_allclose(covariance * abs(covariance), upper, atol=1e-5)


@pytest.mark.parametrize("sides", [(7, 7), (2, 3), (5, 14)])
def test_a_grid_is_adaptive_pooling_where_the_sides_do_not_divide(sides):
    x = torch.randn(2, *sides, 3, generator=torch.Generator().manual_seed(0))
    tap = Tap(station=0, stations=2, module="", channels=3, statistic="grid")

    (grid,) = pool(x, None, [tap])

    assert_close(grid, nn.AdaptiveAvgPool2d(4)(x.movedim(-1, 1)).movedim(1, -1).flatten(1))


def test_a_texts_depths_are_the_librarys_hidden_states(folder):
    network = tiny.save(folder, "llama", "", num_hidden_layers=6)

    found = depths_of(tapped(folder), tiny.TEXTS)

    for row, text in zip(found, tiny.TEXTS, strict=True):
        states = network(**tiny.tokenizer()(text, return_tensors="pt"), output_hidden_states=True)
        tokens = nn.functional.normalize(torch.cat(states.hidden_states), dim=2)
        assert_close(row, tokens.mean(dim=1).flatten(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", ["bert", "gpt2", "bart", "t5", "fnet", "deberta-v2", "big_bird"])
def test_a_texts_depths_do_not_depend_on_its_batch(folder, kind):
    tiny.save(folder, kind)
    model = tapped(folder)

    alone = torch.cat([depths_of(model, [text], cached=False) for text in tiny.TEXTS])

    tiny.assert_same(depths_of(model, tiny.TEXTS), alone)


def test_the_trunk_is_found_in_inference_mode(folder):
    tiny.save_deep_resnet(folder)

    with torch.inference_mode():
        assert len(tiny.extractor(folder).info.stages) == 6


def test_cached_depths_serve_the_last_layer_too_but_not_other_taps(folder):
    tiny.save_deep_resnet(folder)
    first = depths_of(tapped(folder), tiny.images())
    plain, same, fewer = tiny.extractor(folder), tapped(folder), tapped(folder)
    fewer.tap(fewer.taps[1:2])

    tiny.features(plain, tiny.images())

    assert torch.equal(depths_of(same, tiny.images()), first)
    assert "_loaded" not in vars(plain) | vars(same)
    assert_close(depths_of(fewer, tiny.images()), first[:, 8:16])


@pytest.mark.parametrize(("rows", "most"), [(5_000, 2**14), (60_000, 2**12), (1_280_000, 2**11)])
def test_many_rows_get_narrower_taps(rows, most):
    stages = [Stage(str(at), 1, True, (7, 7, 2048)) for at in range(17)]

    assert most / 2 < sum(tap.width for tap in plan_taps(stages, "image", rows)) <= most


def test_folding_channels_keeps_distances_on_average():
    x = torch.randn(200, 1024, generator=torch.Generator().manual_seed(0))

    ratios = torch.pdist(depths._folded(x, 128)) / torch.pdist(x)

    assert ratios.mean() == pytest.approx(1, abs=0.02) and ratios.std() < 0.1


def test_renamed_modules_are_found_by_their_place_or_refused():
    stages = trunk_of(network := Odd(), 5)
    taps = plan_taps(stages, "image")
    older = [tap.model_copy(update={"module": f"old.{tap.module}"}) for tap in taps]

    assert relocated(older, network, stages) == taps
    with pytest.raises(InputError, match="Install the versions"):
        relocated(older, network, stages[1:])


@pytest.mark.slow
def test_a_graph_pools_channels_that_never_fire_as_torch_does():
    onnxruntime = pytest.importorskip("onnxruntime")
    place = {"station": 0, "stations": 1, "module": "", "channels": 4}

    class Pooling(nn.Module):
        def forward(self, x):
            taps = (Tap(**place, statistic=s) for s in ("spread", "covariance", "token mean"))
            return torch.cat([next(pool(x, None, [tap])) for tap in taps], dim=1)

    x = torch.arange(24.0).view(2, 3, 4)
    x[:, :, 0] = x[:, 0] = 0
    graph = torch.onnx.export(Pooling().eval(), (x,), dynamo=True).model_proto.SerializeToString()

    (found,) = onnxruntime.InferenceSession(graph).run(None, {"x": x.numpy()})

    assert_close(torch.from_numpy(found), Pooling()(x))

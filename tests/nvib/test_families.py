"""The promises that hold for every family."""

from functools import cache
from itertools import product
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

from tests.nvib import tiny
from tests.nvib.reference import slow_sites
from uqtool.nvib import Taus, attach, attention
from uqtool.nvib.sites import survey

CPU_KERNEL = attention._CPU_KERNEL
every_family = pytest.mark.parametrize("family", tiny.FAMILIES)
every_generator = pytest.mark.parametrize("family", tiny.GENERATORS)


def on_each_kernel(families):
    dense = [(each, "log-sum-exp") for each in families if each in tiny.DENSE]
    fused = product([x for x in families if x not in tiny.DENSE], ["log-sum-exp", "extra channels"])
    return pytest.mark.parametrize(("family", "kernel"), [*fused, *dense], indirect=["kernel"])


@pytest.fixture
def regularised(family):
    with tiny.borrowed(family) as found:
        yield found


@cache
def stock_sites(family):
    return survey(tiny.stock(family), lambda: tiny.stock(family)(**tiny.batch(family)))[0]


def by_definition(family, nvib):
    """Run `tiny.stock(family)` by the definition, with this prior and these taus."""
    return slow_sites(stock_sites(family), nvib.prior_tensors(), nvib.taus)


def tolerance(family):
    # These compute their norms or rotations in float32, whatever the model's dtype.
    loose = family in tiny.GENERATORS and family not in ("bart", "marian", "gpt2")
    loose |= family == "modernbert"
    return {"atol": 1e-5 if loose else 1e-10, "rtol": 0}


@pytest.mark.parametrize("family", ["whisper", "qwen2", "gpt_neox", "qwen3"])
def test_s_is_the_root_of_the_head_wherever_the_model_applies_it(family, regularised):
    for layer in regularised[1].layers:
        assert layer.site.scaling == pytest.approx(layer.site.head_dim**-0.5)


@pytest.mark.parametrize("family", tiny.DENSE)
def test_a_dense_family_reaches_no_fused_kernel(family, regularised, monkeypatch):
    for name in ("_suits_cpu_kernel", "_extra_channel_attention"):
        monkeypatch.setattr(attention, name, lambda *_: pytest.fail("test it on both kernels"))
    tiny.logits(regularised[0], tiny.batch(family))


@every_family
def test_identity_changes_nothing(family, monkeypatch):
    model, inputs = tiny.build(family), tiny.batch(family)
    stock = tiny.logits(model, inputs)

    nvib = attach(model, lambda: model(**inputs))
    differences = [nvib.check_identity(lambda: tiny.logits(model, inputs))]
    monkeypatch.setattr(attention, "_CPU_KERNEL", None)  # the route of every other device
    differences.append(nvib.check_identity(lambda: tiny.logits(model, inputs)))

    assert torch.equal(tiny.logits(model, inputs), stock)
    assert all(each <= tolerance(family)["atol"] for each in differences)
    expected = {"decoder" if family in tiny.GENERATORS else "encoder": 1 + (family != "albert")}
    if "labels" in inputs:
        encoder, decoder = (3, 2) if family.endswith("t5") else (2, 3)
        expected = {"encoder": encoder, "cross": decoder, "decoder": decoder}
    assert nvib.layer_counts == expected
    ran = set()
    with nvib.observing(lambda layer, *_: ran.add(layer.name)):
        tiny.logits(model, inputs)
    assert len(ran) == len(nvib.layers) == sum(expected.values())


@every_family
def test_the_weights_stay_and_detaching_restores_the_model(family):
    stock, inputs = tiny.stock(family), tiny.batch(family)
    model, nvib = tiny.regularised(family)
    assert (tiny.logits(model, inputs) - tiny.logits(stock, inputs)).abs().max() > 1e-3
    assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)

    nvib.detach()

    assert torch.equal(tiny.logits(model, inputs), tiny.logits(stock, inputs))
    for module, original in zip(model.modules(), stock.modules(), strict=True):
        assert vars(module).keys() == vars(original).keys()
        assert len(module._forward_pre_hooks) == len(original._forward_pre_hooks)


@cache
def defined(family, prior_mass, tau_sigma):
    """Return inputs, their logits and each layer's mass by the definition, for either kernel."""
    stock, found = tiny.stock(family), []
    with (
        tiny.borrowed(family, prior_mass, tau_sigma) as (_, nvib),
        by_definition(family, nvib) as slow,
    ):
        for inputs in (tiny.batch(family), tiny.batch(family, rows=(0, 0))):  # padded, then not
            logits = tiny.logits(stock, inputs)
            masses = {
                name: each.mass.mean(dim=1)[tiny.real_tokens(inputs, each.site.group)].mean().item()
                for name, each in slow.items()
            }
            found.append((inputs, logits, masses))
    return found


@on_each_kernel(tiny.FAMILIES)
@pytest.mark.parametrize(("prior_mass", "tau_sigma"), [(0.2, 0.6), (0.0, 0.8), (0.3, 0.0)])
def test_the_fast_form_equals_the_definition(family, prior_mass, tau_sigma, kernel):
    cases = defined(family, prior_mass, tau_sigma)
    with tiny.borrowed(family, prior_mass, tau_sigma) as (model, nvib):
        for inputs, expected, masses in cases:
            with nvib.measure() as mass:
                assert_close(tiny.logits(model, inputs), expected, **tolerance(family))
            if family != "albert":  # whose one layer runs twice
                assert mass.by_layer() == pytest.approx(masses, abs=1e-5)


@every_family
def test_tuned_numbers_and_their_gradients_equal_the_definition(family, regularised):
    (model, nvib), inputs = regularised, tiny.batch(family)
    parameters = tiny.tune(family, model, nvib)
    values = [each for group in parameters.parameter_groups() for each in group["params"]]
    torch.manual_seed(0)
    direction = [torch.randn_like(each) for each in values]

    @torch.no_grad()
    def moved(step):
        torch._foreach_add_(values, direction, alpha=step)
        nvib.taus = parameters.settings()
        torch._foreach_add_(values, direction, alpha=-step)
        with by_definition(family, nvib):
            return tiny.logits(tiny.stock(family), inputs)

    slope = (moved(1e-3).sin().sum() - moved(-1e-3).sin().sum()) / 2e-3
    assert_close(moved(0), tiny.logits(model, inputs), **tolerance(family))
    nvib.taus = parameters.settings()
    gradients = torch.autograd.grad(tiny.logits.__wrapped__(model, inputs).sin().sum(), values)
    found = sum(a @ b for a, b in zip(gradients, direction, strict=True))
    assert_close(found, slope, rtol=0.01, atol=0.01)


@pytest.mark.parametrize("family", [each for each in tiny.FAMILIES if each != "albert"])
def test_the_prior_is_the_moments_of_the_real_tokens(family):
    stock, model, inputs = tiny.stock(family), tiny.build(family), tiny.batch(family)
    nvib = attach(model, lambda: model(**inputs))
    with nvib.estimate_prior():
        model(**tiny.batch(family, rows=(0, 1)))
        model(**tiny.batch(family, rows=(2,)))

    with by_definition(family, nvib) as slow:
        tiny.logits(stock, inputs)
    expected = {}
    for name, layer in slow.items():
        group = "encoder" if layer.site.group == "cross" else layer.site.group
        z = layer.z[tiny.real_tokens(inputs, group)].flatten(0, -2)
        log_alpha = z.square().sum(dim=1) * layer.site.scaling / 2
        moments = {"mu": z.mean(0), "var": z.var(0), "log_alpha": log_alpha.mean()}
        moments["eps"] = log_alpha.std()
        expected |= {f"{name}.{field}": moment for field, moment in moments.items()}
    assert_close(nvib.prior_tensors(), expected, **tolerance(family))


@on_each_kernel(tiny.FAMILIES)
def test_a_row_does_not_depend_on_its_batch_or_padding(family, regularised, kernel):
    model, nvib = regularised
    with nvib.measure() as together:
        batched = tiny.logits(model, tiny.batch(family))
    with nvib.measure() as alone:
        singly = [tiny.logits(model, tiny.batch(family, rows=(row,))) for row in range(3)]

    assert_close(batched, torch.cat(singly), **tolerance(family))
    if family != "albert":
        assert len(together.by_row()) == 3
        assert_close(together.by_row(), alone.by_row(), **tolerance(family))


@cache
def generated_without_a_cache(family, beams):
    """Take the CPU's route whichever test asks first. Here both routes equal the definition."""
    with tiny.borrowed(family) as (model, _), patch.object(attention, "_CPU_KERNEL", CPU_KERNEL):
        return tiny.generate(model, tiny.batch(family), num_beams=beams, use_cache=False)


@on_each_kernel(tiny.GENERATORS)
@pytest.mark.parametrize("beams", [1, 3])
def test_cached_generation_equals_uncached(family, regularised, beams, kernel):
    cached = tiny.generate(regularised[0], tiny.batch(family), num_beams=beams, use_cache=True)
    uncached = generated_without_a_cache(family, beams)
    assert torch.equal(cached.sequences, uncached.sequences)
    assert_close(cached.logits, uncached.logits, atol=1e-5, rtol=0)


@every_generator
def test_generation_does_not_depend_on_padding(family, regularised):
    model, _ = regularised
    batched = generated_without_a_cache(family, 1)
    alone = tiny.generate(model, tiny.batch(family, rows=(1,)))
    assert_close(torch.stack(batched.logits)[:, 1:2], torch.stack(alone.logits), atol=1e-5, rtol=0)


@every_generator
def test_rewritten_attention_at_identity_generates_the_same_tokens(family, regularised):
    model, nvib = regularised
    stock = tiny.generate(tiny.stock(family), tiny.batch(family), num_beams=2)
    # Measuring keeps the rewritten attention in use, where identity alone would bypass it.
    with nvib.using(Taus()), nvib.measure():
        rewritten = tiny.generate(model, tiny.batch(family), num_beams=2)
    assert torch.equal(rewritten.sequences, stock.sequences)


def in_half(model, family, dtype):
    inputs = {k: x.to(dtype) if x.is_floating_point() else x for k, x in tiny.batch(family).items()}
    half = tiny.logits(model.to(dtype), inputs)
    assert half.dtype == dtype
    return half


@every_family
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_about_as_close_as_the_stock_model(family, dtype, monkeypatch):
    stock, (model, _) = tiny.build(family), tiny.regularised(family)
    exact = {each: tiny.logits(each, tiny.batch(family)) for each in (stock, model)}

    def error(network):
        return (in_half(network, family, dtype) - exact[network]).norm() / exact[network].norm()

    allowed = 3 * error(stock) + 2 * torch.finfo(dtype).eps
    assert error(model) < allowed
    monkeypatch.setattr(attention, "_CPU_KERNEL", None)  # the route of every other device
    assert error(model) < allowed

"""The promises that hold for every family."""

from functools import cache

import pytest
import torch
from torch.testing import assert_close

from tests.nvib import tiny
from tests.nvib.reference import slow_nvib
from uqtool.nvib import Taus, attach

every_family = pytest.mark.parametrize("family", tiny.FAMILIES)
every_generator = pytest.mark.parametrize("family", tiny.GENERATORS)


def by_definition(family, stock, nvib):
    return slow_nvib(stock, nvib.prior_tensors(), nvib.taus, lambda: stock(**tiny.batch(family)))


def tolerance(family):
    # These compute their norms or rotations in float32, whatever the model's dtype.
    loose = family in tiny.GENERATORS and family not in ("bart", "marian", "gpt2")
    loose |= family == "modernbert"
    return {"atol": 1e-5 if loose else 1e-10, "rtol": 0}


@pytest.mark.parametrize("family", ["whisper", "qwen2", "gpt_neox", "qwen3"])
def test_s_is_the_root_of_the_head_wherever_the_model_applies_it(family):
    for layer in tiny.regularised(family)[1].layers:
        assert layer.site.scaling == pytest.approx(layer.site.head_dim**-0.5)


@every_family
def test_identity_changes_nothing(family, kernel):
    model, inputs = tiny.build(family), tiny.batch(family)
    stock = tiny.logits(model, inputs)

    nvib = attach(model, lambda: model(**inputs))
    difference = nvib.check_identity(lambda: tiny.logits(model, inputs))

    assert torch.equal(tiny.logits(model, inputs), stock)
    assert difference <= tolerance(family)["atol"]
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
    stock, inputs = tiny.build(family), tiny.batch(family)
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
    stock, found = tiny.build(family), []
    with by_definition(family, stock, tiny.regularised(family, prior_mass, tau_sigma)[1]) as slow:
        for inputs in (tiny.batch(family), tiny.batch(family, rows=(0, 0))):  # padded, then not
            logits = tiny.logits(stock, inputs)
            masses = {
                name: each.mass.mean(dim=1)[tiny.real_tokens(inputs, each.site.group)].mean().item()
                for name, each in slow.items()
            }
            found.append((inputs, logits, masses))
    return found


@every_family
@pytest.mark.parametrize(("prior_mass", "tau_sigma"), [(0.2, 0.6), (0.0, 0.8), (0.3, 0.0)])
def test_the_fast_form_equals_the_definition(family, prior_mass, tau_sigma, kernel):
    model, nvib = tiny.regularised(family, prior_mass, tau_sigma)
    for inputs, expected, masses in defined(family, prior_mass, tau_sigma):
        with nvib.measure() as mass:
            assert_close(tiny.logits(model, inputs), expected, **tolerance(family))
        if family != "albert":  # whose one layer runs twice
            assert mass.by_layer() == pytest.approx(masses, abs=1e-5)


@every_family
def test_tuned_numbers_and_their_gradients_equal_the_definition(family):
    (model, parameters), inputs = tiny.tuned(family), tiny.batch(family)
    stock, nvib = tiny.build(family), parameters.nvib
    values = [each for group in parameters.parameter_groups() for each in group["params"]]
    direction = [torch.randn_like(each) for each in values]

    @torch.no_grad()
    def moved(step):
        torch._foreach_add_(values, direction, alpha=step)
        nvib.taus = parameters.settings()
        torch._foreach_add_(values, direction, alpha=-step)
        with by_definition(family, stock, nvib):
            return tiny.logits(stock, inputs)

    slope = (moved(1e-3).sin().sum() - moved(-1e-3).sin().sum()) / 2e-3
    assert_close(moved(0), tiny.logits(model, inputs), **tolerance(family))
    nvib.taus = parameters.settings()
    gradients = torch.autograd.grad(tiny.logits.__wrapped__(model, inputs).sin().sum(), values)
    found = sum(a @ b for a, b in zip(gradients, direction, strict=True))
    assert_close(found, slope, rtol=0.01, atol=0.01)


@pytest.mark.parametrize("family", [each for each in tiny.FAMILIES if each != "albert"])
def test_the_prior_is_the_moments_of_the_real_tokens(family):
    stock, model, inputs = tiny.build(family), tiny.build(family), tiny.batch(family)
    nvib = attach(model, lambda: model(**inputs))
    with nvib.estimate_prior():
        model(**tiny.batch(family, rows=(0, 1)))
        model(**tiny.batch(family, rows=(2,)))

    with by_definition(family, stock, nvib) as slow:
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


@every_family
def test_a_row_does_not_depend_on_its_batch_or_padding(family, kernel):
    model, nvib = tiny.regularised(family)
    with nvib.measure() as together:
        batched = tiny.logits(model, tiny.batch(family))
    with nvib.measure() as alone:
        singly = [tiny.logits(model, tiny.batch(family, rows=(row,))) for row in range(3)]

    assert_close(batched, torch.cat(singly), **tolerance(family))
    if family != "albert":
        assert len(together.by_row()) == 3
        assert_close(together.by_row(), alone.by_row(), **tolerance(family))


@every_generator
@pytest.mark.parametrize("beams", [1, 3])
def test_cached_generation_equals_uncached(family, beams, kernel):
    model, _ = tiny.regularised(family)
    cached, uncached = (
        tiny.generate(model, tiny.batch(family), num_beams=beams, use_cache=use_cache)
        for use_cache in (True, False)
    )
    assert torch.equal(cached.sequences, uncached.sequences)
    assert_close(cached.logits, uncached.logits, atol=1e-5, rtol=0)


@every_generator
def test_generation_does_not_depend_on_padding(family):
    model, _ = tiny.regularised(family)
    batched = tiny.generate(model, tiny.batch(family))
    alone = tiny.generate(model, tiny.batch(family, rows=(1,)))
    assert_close(torch.stack(batched.logits)[:, 1:2], torch.stack(alone.logits), atol=1e-5, rtol=0)


@every_generator
def test_rewritten_attention_at_identity_generates_the_same_tokens(family):
    model, nvib = tiny.regularised(family)
    stock = tiny.generate(tiny.build(family), tiny.batch(family), num_beams=2)
    # Measuring keeps the rewritten attention in use, where identity alone would bypass it.
    with nvib.using(Taus()), nvib.measure():
        rewritten = tiny.generate(model, tiny.batch(family), num_beams=2)
    assert torch.equal(rewritten.sequences, stock.sequences)


def rounding_error(model, family, dtype):
    inputs = tiny.batch(family)
    exact = tiny.logits(model, inputs)
    inputs = {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    half = tiny.logits(model.to(dtype), inputs)
    assert half.dtype == dtype
    return (half - exact).norm() / exact.norm()


@cache
def allowed_error(family, dtype):
    return 3 * rounding_error(tiny.build(family), family, dtype) + 2 * torch.finfo(dtype).eps


@every_family
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_about_as_close_as_the_stock_model(family, dtype, kernel):
    assert rounding_error(tiny.regularised(family)[0], family, dtype) < allowed_error(family, dtype)

"""Attaching, measuring and solving, and what they refuse."""

import copy
import json
import math

import peft
import pytest
import safetensors.torch
import timm
import torch
import transformers
from torch.testing import assert_close
from transformers.models.bert import modeling_bert

from tests.nvib import tiny
from tests.nvib.reference import slow_nvib
from uqtool.errors import InputError
from uqtool.nvib import Setting, Tau, Taus, attach
from uqtool.nvib.projections import Probed
from uqtool.nvib.state import Moments


def test_unsupported_models_are_refused_by_name():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 8, "vocab_size": 9}
    # It adds a convolution of its values to what attention gives.
    mixed = transformers.NystromformerModel(
        transformers.NystromformerConfig(**sizes, num_attention_heads=2)
    )
    with pytest.raises(InputError, match="NystromformerSelfAttention also uses its values"):
        attach(mixed.eval(), lambda: mixed(torch.tensor([[3, 4, 5]])))
    resnet = timm.create_model("test_resnet").eval()
    with pytest.raises(InputError, match=r"ResNet.*no known attention"):
        attach(resnet, lambda: resnet(torch.zeros(1, 3, 32, 32)))
    flex = tiny.build("llama", attn_implementation="flex_attention")
    mask = torch.zeros(1, 1, 3, 3)  # given, as compiling flex's own takes seconds
    with pytest.raises(InputError, match="attn_implementation='sdpa'"):
        attach(flex, lambda: flex(torch.tensor([[3, 4, 5]]), attention_mask=mask))


@pytest.mark.parametrize(
    ("family", "name", "change", "message"),
    [
        ("llama", "v_proj", torch.nn.Tanh(), "changes its values"),
        ("llama", "k_proj", torch.nn.Tanh(), "keys by more than a rotation"),
        ("qwen3", "k_proj", torch.nn.Tanh(), "before it normalises"),
        ("llama", "q_proj", torch.nn.Tanh(), "queries by more than a rotation"),
    ],
)
def test_attention_that_is_not_linear_in_its_input_is_refused(family, name, change, message):
    model = tiny.build(family)
    attention = model.model.layers[1].self_attn
    setattr(attention, name, torch.nn.Sequential(getattr(attention, name), change))
    with pytest.raises(InputError, match=rf"layers\.1\.self_attn.*{message}"):
        attach(model)
    assert "forward" not in vars(attention) and attention.config is model.config


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: timm.models.nest.Attention(16, 2), (2, 3, 4, 16)),  # windows after the heads
        (lambda: timm.models.vision_transformer_sam.Attention(16, 2), (2, 2, 3, 16)),  # one axis
        (lambda: timm.layers.Attention2d(16, num_heads=2, head_first=True), (2, 16, 2, 3)),
        (lambda: timm.models.levit.Attention(16, 4, 2, 2.0, resolution=2), (2, 4, 16)),
    ],
    ids=["five axes", "three axes", "convolutions", "batch norms and wider values"],
)
@torch.no_grad()
def test_other_layouts_equal_the_stock_layer_and_the_definition(layer, shape):
    torch.manual_seed(0)
    layer, inputs = layer().double(), torch.randn(shape).double()
    layer.eval()
    for each in layer.parameters():
        each.normal_(0, 0.3)
    stock, nvib = layer(inputs), attach(layer, lambda: layer(inputs))
    assert nvib.check_identity(lambda: layer(inputs)) < 1e-9
    with nvib.estimate_prior():
        layer(inputs)
    nvib.taus = taus = nvib.solve({"encoder": Setting(0.2, 0.6)}, lambda: layer(inputs))

    fast, prior = layer(inputs), nvib.prior_tensors()

    nvib.detach()
    with slow_nvib(layer, prior, taus, lambda: layer(inputs)):
        assert_close(fast, layer(inputs))
    assert (fast - stock).abs().max() > 1e-3


def test_an_unmerged_adapter_gives_what_the_merged_model_does():
    (model, nvib), inputs = tiny.regularised("lora"), tiny.batch("lora")
    merged = tiny.build("lora")
    for name, layer in list(merged.named_modules()):
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.merge()
            merged.set_submodule(name, layer.base_layer)
    other = attach(merged)
    other.load_prior(nvib.prior_tensors())
    other.taus = nvib.taus

    assert_close(tiny.logits(model, inputs), tiny.logits(merged, inputs), atol=1e-6, rtol=0)


def test_a_layer_that_clips_only_large_inputs_is_not_taken_for_linear():
    model = tiny.build("llama")
    attention = model.model.layers[1].self_attn
    attention.v_proj = torch.nn.Sequential(attention.v_proj, torch.nn.Hardtanh(-20, 20))

    assert Probed.of(attention.v_proj, torch.randn(1, 5, 32).double()) is None


def test_an_old_checkpoints_survey_finds_only_what_it_did():
    model = tiny.build("mpnet")

    with pytest.raises(InputError, match="no known attention"):
        attach(model, plain_only=True)


def test_misuse_is_named():
    model, inputs = tiny.build("t5"), tiny.batch("t5")
    nvib = attach(model)
    with pytest.raises(InputError, match="already attached"):
        attach(model)
    with pytest.raises(InputError, match="no prior"):
        nvib.taus = Taus(cross=Tau(sigma=0.5))
    with pytest.raises(InputError, match=r"cross\.0.*did not run"):
        nvib.check_identity(lambda: model.encoder(inputs["input_ids"]).last_hidden_state)
    with pytest.raises(InputError, match=r"cross\.0 saw 0 real tokens"), nvib.estimate_prior():
        model.encoder(inputs["input_ids"])
    with pytest.raises(InputError, match=r"model\.eval"), nvib.estimate_prior():
        model.train()(**inputs)
    nvib.detach()
    with pytest.raises(InputError, match="detached"):
        nvib.taus = Taus()


@pytest.mark.parametrize("family", ["bert", "gpt2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_is_refused(family, dtype):
    model, _ = tiny.regularised(family)
    with pytest.raises(InputError, match=r"model\.to\(torch\.bfloat16\)"), torch.autocast("cpu"):
        model.to(dtype)(**tiny.batch(family))


@pytest.mark.parametrize("family", ["t5", "gpt2", "timm", "mpnet", "timm-beit"])
def test_a_copy_keeps_its_taus_when_the_original_is_detached(family):
    (model, nvib), inputs = tiny.regularised(family), tiny.batch(family)
    expected, twin = tiny.logits(model, inputs), copy.deepcopy(model)
    nvib.detach()
    assert torch.equal(tiny.logits(twin, inputs), expected)


def test_the_identity_check_catches_attention_that_differs(monkeypatch):
    eager = modeling_bert.eager_attention_forward
    model = tiny.build("bert", attn_implementation="eager")
    nvib = attach(model)
    doubled = lambda *args, **kwargs: (2 * eager(*args, **kwargs)[0], None)  # noqa: E731
    monkeypatch.setattr(modeling_bert, "eager_attention_forward", doubled)
    with pytest.raises(InputError, match="moved by"):
        nvib.check_identity(lambda: tiny.logits(model, tiny.batch("bert")))


@pytest.mark.parametrize("family", ["bert", "bart", "gpt2", "t5"])
def test_a_model_with_eager_masks_gives_the_same_results(family, kernel):
    model, nvib = tiny.regularised(family)
    eager, eager_nvib = tiny.regularised(family, attn_implementation="eager")
    inputs = tiny.batch(family)
    assert_close(eager_nvib.prior_tensors(), nvib.prior_tensors(), atol=1e-5, rtol=0)
    assert_close(tiny.logits(eager, inputs), tiny.logits(model, inputs), atol=1e-4, rtol=0)


def test_a_saved_prior_serves_the_bare_model(tmp_path):
    model, nvib = tiny.regularised("bert")
    safetensors.torch.save_file(nvib.prior_tensors(), tmp_path / "prior")
    bare = tiny.build("bert").bert

    loaded = attach(bare)
    loaded.load_prior(safetensors.torch.load_file(tmp_path / "prior"))
    loaded.taus = Taus.from_json(json.loads(json.dumps(nvib.taus.to_json())))

    inputs = tiny.batch("bert")
    assert torch.equal(bare(**inputs).pooler_output, model.bert(**inputs).pooler_output)


def test_a_foreign_or_damaged_prior_is_refused():
    _, nvib = tiny.regularised("bert")
    with pytest.raises(InputError, match="does not fit"):
        nvib.load_prior(tiny.regularised("gpt2")[1].prior_tensors())
    with pytest.raises(InputError, match=r"encoder\.1\.var is damaged"):
        nvib.load_prior(nvib.prior_tensors() | {"encoder.1.var": -torch.ones(32)})


def test_the_prior_is_exact_when_the_mean_dwarfs_the_spread():
    z = 1e8 + torch.randn(50, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    moments = Moments()
    for part in z.split([1, 0, 30, 19]):
        moments.merge(Moments.of(part, scaling=1.0))
    assert_close(moments.prior("encoder.0").var, z.var(dim=0), rtol=1e-6, atol=0)


def test_decoder_padding_is_told_by_its_mask_or_by_the_labels():
    model, nvib = tiny.regularised("bart")
    by_labels, inputs = nvib.prior_tensors(), tiny.batch("bart")
    labels = inputs.pop("labels")
    with nvib.estimate_prior():
        model(
            **inputs,
            decoder_input_ids=model.prepare_decoder_input_ids_from_labels(labels),
            decoder_attention_mask=(labels != -100).long(),
        )
    assert_close(nvib.prior_tensors(), by_labels)


def test_a_decoder_that_reads_the_input_shares_its_padding():
    model = tiny.build("bart").model
    nvib = attach(model)

    def prior(*batches):
        with nvib.estimate_prior():
            for inputs in batches:
                model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
        return nvib.prior_tensors()

    assert_close(prior(tiny.batch("bart")), prior(*(tiny.batch("bart", (i,)) for i in range(3))))


@pytest.mark.parametrize("family", ["bert", "t5", "llama"])
def test_solving_reaches_the_wanted_mass(family, kernel):
    model, nvib = tiny.regularised(family)
    inputs = tiny.batch(family, rows=(0, 1, 2) * 20)  # more queries than the ranks that are kept
    wanted = dict(zip(nvib.groups, (0.3, 0.0, 0.1), strict=False))
    settings = {group: Setting(mass, 0.5) for group, mass in wanted.items()}

    for passes, error in ((1, 0.05), (4, 0.002)):
        taus = nvib.solve(settings, lambda: model(**inputs), passes=passes)
        with nvib.using(taus), nvib.measure() as mass:
            model(**inputs)
        assert tiny.by_group(mass) == pytest.approx(wanted, abs=error)


@pytest.mark.parametrize("family", ["bart", "t5"])
def test_encoder_outputs_serve_other_decoder_taus(family):
    model, nvib = tiny.regularised(family)
    inputs = tiny.batch(family)
    encoded = model.get_encoder()(inputs["input_ids"], attention_mask=inputs["attention_mask"])
    settings = {"encoder": Setting(0.2, 0.6), "cross": Setting(0.1, 1.0)}

    before, nvib.taus = nvib.taus, nvib.solve(settings, lambda: model(**inputs))

    assert nvib.taus.encoder == before.encoder
    reused = tiny.generate(model, inputs, num_beams=2, encoder_outputs=encoded)
    assert_close(reused.logits, tiny.generate(model, inputs, num_beams=2).logits)


@pytest.mark.parametrize("family", ["bart", "t5"])
def test_cached_generation_equals_uncached_when_one_group_alone_is_blurred(family):
    (model, nvib), inputs = tiny.regularised(family), tiny.batch(family)
    for group in nvib.groups:
        nvib.taus = Taus.of({group: Tau(sigma=0.8)})
        cached, uncached = (
            tiny.generate(model, inputs, num_beams=2, use_cache=each) for each in (True, False)
        )
        assert_close(cached.logits, uncached.logits, atol=1e-5, rtol=0)


def test_a_cropped_copy_of_the_cache_continues_correctly(kernel):
    model, _ = tiny.regularised("gpt2")
    ids = tiny.batch("gpt2", rows=(0,))["input_ids"]
    with torch.no_grad():
        whole = model(ids, use_cache=True)
        cache = copy.deepcopy(whole.past_key_values)
        cache.crop(-3)
        assert_close(model(ids[:, -3:], past_key_values=cache).logits, whole.logits[:, -3:])


def test_a_cache_without_the_key_bias_is_refused():
    model, nvib = tiny.regularised("gpt2")
    inputs = tiny.batch("gpt2", rows=(0,))
    with nvib.using(Taus()):
        cache = model(**inputs, use_cache=True).past_key_values
    with pytest.raises(InputError, match="other taus"):
        model(inputs["input_ids"][:, :1], past_key_values=cache)
    with pytest.raises(InputError, match="cache_implementation='dynamic'"):
        tiny.generate(model, inputs, cache_implementation="static")


@pytest.mark.parametrize("family", ["timm", "vit", "bert", "gpt2"])
def test_input_gradients_match_finite_differences_even_after_inference_mode(family):
    model, _ = tiny.regularised(family)
    inputs = tiny.batch(family)
    with torch.inference_mode():
        model(**inputs)
    if "input_ids" in inputs:
        inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids")).detach()
    name = next(name for name, x in inputs.items() if x.is_floating_point())

    def run(x):
        output = model(**inputs | {name: x})
        return getattr(output, "logits", output)

    assert torch.autograd.gradcheck(run, inputs[name].requires_grad_(), fast_mode=True)


def test_taus_make_strict_json():
    taus = Taus(encoder=Tau(-2.5, 0.0), decoder=Tau(sigma=0.5))
    assert Taus.from_json(json.loads(json.dumps(taus.to_json(), allow_nan=False))) == taus


@pytest.mark.parametrize(
    "make",
    [
        lambda: Tau(alpha=math.nan),
        lambda: Tau(alpha=-math.inf),
        lambda: Tau(sigma=-0.1),
        lambda: Setting(prior_mass=1.0),
        lambda: Taus.of({"self": Tau()}),
        lambda: Taus.from_json({"cross": {"tau_alpha": "3", "tau_sigma": 0}}),
    ],
)
def test_impossible_settings_are_refused(make):
    with pytest.raises(InputError):
        make()

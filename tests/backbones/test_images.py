"""Image checkpoints of timm and transformers, and their own preprocessing."""

import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file

from tests.backbones import tiny
from tests.backbones.tiny import assert_same
from uqtool.backbones.spec import Runtime
from uqtool.data.inputs import items_in_memory
from uqtool.errors import InputError

IMAGES = tiny.images()
SMALL_VIT = {
    "img_size": 32,
    "embed_dim": 12,
    "depth": 1,
    "pretrained_cfg_overlay": {"input_size": (3, 32, 32)},
}


def pixels(processor):
    return processor(images=IMAGES, return_tensors="pt")


@pytest.mark.parametrize(
    ("name", "options", "width", "layers"),
    [
        ("test_resnet", {}, 96, "fc"),
        ("mobilenetv3_small_050", {}, 1024, "classifier"),
        ("mobilenetv4_conv_small_035", {}, 1280, "classifier"),
        ("deit_tiny_distilled_patch16_224", SMALL_VIT, 24, "head and head_dist"),
    ],
)
def test_timm_features_reproduce_the_logits(folder, name, options, width, layers):
    network = tiny.save_small_timm(folder, name, **options)
    model = tiny.extractor(folder)

    assert_same(tiny.logits(model, IMAGES), network(tiny.timm_pixels(network, IMAGES)))
    assert (model.info.width, model.info.features) == (width, f"the input of {layers}")


def test_a_timm_model_with_no_classes_is_headless(folder):
    network = tiny.save_small_timm(folder, num_classes=0)
    model = tiny.extractor(folder)

    assert_same(tiny.features(model, IMAGES), network(tiny.timm_pixels(network, IMAGES)))
    assert model.info.own_head is None


def test_a_timm_model_that_does_not_pool_is_refused(folder):
    tiny.save_timm(folder, num_classes=0, global_pool="")
    with pytest.raises(InputError, match=r"shape \(96, 5, 5\), not one vector"):
        tiny.features(tiny.extractor(folder), IMAGES)


def test_a_timm_folder_brings_its_own_preprocessing_and_labels(folder):
    recipe = {"mean": [0.5] * 3, "std": [0.2] * 3, "interpolation": "bicubic", "crop_pct": 0.9}
    network = tiny.timm_model("test_resnet", pretrained_cfg_overlay=recipe)
    labels = {"label_names": ["ant", "bee", "fly"]}
    timm.models.save_for_hf(network, folder, model_config=labels, safe_serialization=True)
    model = tiny.extractor(folder)

    transform = timm.data.create_transform(160, **recipe)
    assert_same(tiny.logits(model, IMAGES), network(torch.stack([*map(transform, IMAGES)])))
    assert recipe.items() <= model.info.preprocessing.items()
    assert model.info.own_head.labels == ["ant", "bee", "fly"]


def test_a_model_of_one_channel_gets_grey_images(folder):
    network = tiny.save_timm(folder, in_chans=1)
    grey = [image.convert("L") for image in IMAGES]
    recipe = timm.data.resolve_model_data_config(timm.create_model(f"local-dir:{folder}"))
    # Older versions of timm keep the three means of RGB.
    recipe |= {name: (sum(recipe[name]) / len(recipe[name]),) for name in ("mean", "std")}
    expected = network(torch.stack([*map(timm.data.create_transform(**recipe), grey)]))
    assert_same(tiny.logits(tiny.extractor(folder), IMAGES), expected)


@pytest.mark.parametrize("classes", [0, 3])
def test_an_architecture_takes_a_file_of_weights(tmp_path, classes):
    network = tiny.timm_model("test_resnet", num_classes=classes)
    save_file(network.state_dict(), file := tmp_path / "tuned.safetensors")
    model = tiny.extractor("test_resnet", weights=str(file))

    found = tiny.logits(model, IMAGES) if classes else tiny.features(model, IMAGES)
    assert_same(found, network(tiny.timm_pixels(network, IMAGES)))
    assert "timm's default for test_resnet" in model.info.warnings[0]


def test_a_training_checkpoint_is_unpickled_only_when_asked(tmp_path):
    network = tiny.timm_model("test_resnet")
    state = {f"module.{name}": each for name, each in network.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": state}, file := tmp_path / "last.pth")

    with pytest.raises(InputError, match="--allow-pickle"):
        tiny.extractor("test_resnet", weights=str(file))
    model = tiny.extractor("test_resnet", Runtime(allow_pickle=True), weights=str(file))
    assert_same(tiny.logits(model, IMAGES), network(tiny.timm_pixels(network, IMAGES)))


def test_weights_that_do_not_fit_the_architecture_are_named(tmp_path):
    state = tiny.timm_model("test_resnet").state_dict()
    del state["layer1.0.conv1.weight"]
    save_file(state, file := tmp_path / "part.safetensors")
    with pytest.raises(InputError, match=r"layer1\.0\.conv1\.weight"):
        tiny.features(tiny.extractor("test_resnet", weights=str(file)), IMAGES)


def test_weights_trained_at_another_size_are_not_resampled_unasked(tmp_path):
    network = tiny.timm_model("test_vit", img_size=32)
    save_file(network.state_dict(), file := tmp_path / "small.safetensors")

    with pytest.raises(InputError, match=r"pos_embed.*--image-size"):
        tiny.features(tiny.extractor("test_vit", weights=str(file)), IMAGES)
    model = tiny.extractor("test_vit", weights=str(file), image_size=32)
    network.pretrained_cfg["input_size"] = (3, 32, 32)
    assert_same(tiny.logits(model, IMAGES), network(tiny.timm_pixels(network, IMAGES)))


@pytest.mark.parametrize(
    ("kind", "task"),
    [
        ("vit", "ForImageClassification"),
        ("dinov2", "ForImageClassification"),
        ("resnet", "ForImageClassification"),
        ("pvt", "ForImageClassification"),
        ("deit", transformers.DeiTForImageClassificationWithTeacher),
    ],
)
def test_transformers_features_reproduce_the_logits_under_its_own_processor(folder, kind, task):
    processor = tiny.image_processor(image_mean=[0.1, 0.2, 0.3], resample=3)
    network = tiny.save(folder, kind, task, processor)
    model = tiny.extractor(folder)

    assert_same(tiny.logits(model, IMAGES), network(**pixels(processor)).logits)
    assert list(model.info.preprocessing["image_mean"]) == [0.1, 0.2, 0.3]


def test_logits_are_found_under_another_name(folder):
    processor = tiny.image_processor()
    network = tiny.save(folder, "pp_lcnet", "ForImageClassification", processor)
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):  # or the input fades out
            layer.running_var.fill_(0.3)
    network.save_pretrained(folder)
    expected = network(**pixels(processor)).last_hidden_state
    assert_same(tiny.logits(tiny.extractor(folder), IMAGES), expected)


@pytest.mark.parametrize(
    ("kind", "task", "embed"),
    [
        ("dinov2", "", lambda network, x: network(**x).pooler_output),
        ("resnet", "", lambda network, x: network(**x).pooler_output.flatten(1)),
        ("clip", "", lambda network, x: network.get_image_features(**x).pooler_output),
        ("siglip", "", lambda network, x: network.get_image_features(**x).pooler_output),
        (
            "clip_vision_model",
            transformers.CLIPVisionModelWithProjection,
            lambda network, x: network(**x).image_embeds,
        ),
        ("clip_vision_model", "", lambda network, x: network(**x).pooler_output),
    ],
)
def test_a_headless_model_gives_the_embedding_it_was_trained_for(folder, kind, task, embed):
    network = tiny.save(folder, kind, task, tiny.image_processor())
    expected = embed(network, pixels(tiny.image_processor()))
    assert_same(tiny.features(tiny.extractor(folder), IMAGES), expected)


def test_a_timm_model_saved_by_transformers_gives_its_pooled_output(folder):
    recipe = timm.models.get_pretrained_cfg("test_resnet").to_dict()
    config = transformers.TimmWrapperConfig(architecture="test_resnet", pretrained_cfg=recipe)
    network = tiny.randomise(transformers.TimmWrapperModel(config))
    network.save_pretrained(folder)
    processor = transformers.TimmWrapperImageProcessor(pretrained_cfg=recipe)
    processor.save_pretrained(folder)

    expected = network(**pixels(processor)).pooler_output
    assert_same(tiny.features(tiny.extractor(folder), IMAGES), expected)


def test_a_masked_autoencoder_sees_the_whole_picture(folder):
    network = tiny.save(folder, "vit_mae", "", tiny.image_processor())
    network.config.mask_ratio = 0.0
    expected = network(**pixels(tiny.image_processor())).last_hidden_state[:, 0]
    assert_same(tiny.features(tiny.extractor(folder), IMAGES), expected)


def test_another_image_size_keeps_the_share_that_is_cropped(folder):
    def processor(side):
        return transformers.BitImageProcessor(size={"shortest_edge": side * 5 // 4}, crop_size=side)

    network = tiny.save(folder, "vit", "ForImageClassification", processor(16))
    expected = network(**pixels(processor(32)), interpolate_pos_encoding=True).logits
    assert_same(tiny.logits(tiny.extractor(folder, image_size=32), IMAGES), expected)


def test_pooling_is_refused_for_timm(folder):
    tiny.save_timm(folder)
    with pytest.raises(InputError, match="--pooling does not apply"):
        tiny.features(tiny.extractor(folder, pooling="max"), IMAGES)


def test_early_features_are_each_channels_mean_and_spread(folder):
    network = tiny.save_small_timm(folder)
    model = tiny.extractor(folder)
    early = model.features(items_in_memory(IMAGES, "image"), "rows").layers["early"]

    seen = []
    layer = network.get_submodule(model.backbone.early_layer)
    layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    network(tiny.timm_pixels(network, IMAGES))
    expected = [seen[0].mean(dim=(2, 3)), seen[0].std(dim=(2, 3), correction=0)]
    assert_same(early, torch.cat(expected, dim=1))


def test_running_changes_no_weight_or_buffer_and_no_random_state(folder):
    tiny.save_small_timm(folder, drop_rate=0.5)
    before = torch.get_rng_state()
    model = tiny.extractor(folder)
    loaded = {name: x.clone() for name, x in model.backbone.network.state_dict().items()}
    tiny.features(model, IMAGES)

    assert torch.equal(torch.get_rng_state(), before)
    assert not any(layer.training for layer in model.backbone.network.modules())
    assert not any(each.requires_grad for each in model.backbone.parameters())
    torch.testing.assert_close(model.backbone.network.state_dict(), loaded, atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["resnet", "vit"])
def test_a_model_of_large_images_is_examined_on_small_ones_if_it_takes_them(folder, kind):
    processor = tiny.image_processor(size={"height": 640, "width": 640})
    shape = {"image_size": 640, "patch_size": 160} if kind == "vit" else {}
    network, sides = tiny.save(folder, kind, "ForImageClassification", processor, **shape), []

    def look(module, inputs):
        if isinstance(module, torch.nn.Conv2d) and module.in_channels == 3:
            sides.extend([inputs[0].shape[-1]] * len(inputs[0]))

    with torch.nn.modules.module.register_module_forward_pre_hook(look):
        model = tiny.extractor(folder)
        assert model.info.own_head is not None

    assert sides.count(640) == 1 < len(sides)  # on which the head is found
    assert_same(tiny.logits(model, IMAGES), network(**pixels(processor)).logits)


def test_a_model_of_one_large_size_is_examined_at_that_size(folder):
    shape = SMALL_VIT | {"img_size": 640, "patch_size": 160}
    shape["pretrained_cfg_overlay"] = {"input_size": (3, 640, 640)}
    network = tiny.save_timm(folder, "test_vit", **shape, num_heads=2)

    assert_same(
        tiny.logits(tiny.extractor(folder), IMAGES), network(tiny.timm_pixels(network, IMAGES))
    )

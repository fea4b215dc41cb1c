"""Naming the trained weights that a transformers model's folder holds, and that go unused."""

import re
from typing import Any

from uqtool.backbones.loading.locate import Located
from uqtool.messages import listing

# What only pretraining needs, and stored constants. No user misses these.
SPARE = re.compile(
    r"(^|\.)(cls|lm_head|lm_predictions|mask_predictions|vocab_\w+|\w*pooler|quantizer"
    r"|project_(q|hid)|proj_out|(generator|discriminator)_\w+|mask_token|masked_spec_embed|lm_loss"
    r"|predictions|final_logits_bias|position_ids|inv_freq|masked_bias|attn\.bias|text_model"
    r"|text_projection|logit_(scale|bias))(\.|$)|^head\.(dense|norm)\."
)
WEIGHT_FILES = (".pkl", ".joblib", ".pt", ".pth", ".bin", ".safetensors")
TRAINER_FILES = re.compile(
    r"(training_args|optimizer|scheduler|scaler|rng_state|(pytorch|openvino|adapter)_model|model\b"
    r"|consolidated).*"
)


def unused_weights(network: Any, located: Located) -> list[str]:
    """Return a warning, if one is due."""
    names = [name for name in network.unused_weights if not SPARE.search(name)]
    # A decoder is spare, unless it is the whole model, as in OPT.
    if network.config.is_encoder_decoder or not hasattr(network.base_model, "decoder"):
        names = [name for name in names if "decoder" not in name.split(".")]
    files = {
        file.name
        for file in located.folder.iterdir()
        if file.suffix in WEIGHT_FILES and not TRAINER_FILES.fullmatch(file.name)
    }
    if (located.folder / "config_setfit.json").exists():  # from the Hub, no pickle is fetched
        files.add("model_head.pkl")
    if not (unused := [*sorted(files), *names]):
        return []
    return [
        f"The model's trained weights in {listing(unused, 4)} are not used, so no figure here is "
        "of the model with them. To include a head of your own, pass the whole module to "
        "uqtool.fit_head."
    ]

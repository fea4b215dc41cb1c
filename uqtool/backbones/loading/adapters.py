"""PEFT adapter folders, merged into their base model."""

from typing import Any

from uqtool.backbones.loading.locate import Located
from uqtool.errors import InputError
from uqtool.messages import listing

HEAD_NAMES = ("classifier", "score", "out_proj")
PREFIX = "base_model.model."


def saved_shapes(located: Located) -> dict[str, tuple[int, ...]]:
    """Return the shape of each weight in the adapter, under its name in the base model."""
    weights = _peft().utils.load_peft_weights(str(located.folder), device="cpu")
    return {k.removeprefix(PREFIX): tuple(v.shape) for k, v in weights.items()}


def head_outputs(located: Located) -> int | None:
    """Return the size of the head that the adapter saved, which its base cannot know."""
    sizes = [
        shape[0]
        for name, shape in saved_shapes(located).items()
        if name.endswith(".weight") and name.split(".")[-2] in HEAD_NAMES
    ]
    return min(sizes, default=None)


def merge_adapter(network: Any, missing: set[str], located: Located) -> tuple[Any, set[str]]:
    """Return the merged network, and the weights that neither base nor adapter supplied."""
    peft = _peft()
    config = peft.PeftConfig.from_pretrained(str(located.folder))
    if config.is_prompt_learning:
        raise InputError(f"{located.folder} is a prompt adapter, which uqtool cannot merge.")
    saved = saved_shapes(located)
    missing = missing - saved.keys()
    if missing and (config.task_type == "SEQ_CLS" or head_outputs(located)):
        raise InputError(
            f"Neither the adapter {located.folder} nor its base holds {listing(sorted(missing))}, "
            "so they would be random. Add them to `modules_to_save`, and save the adapter again."
        )
    config.task_type = None  # the wrapper for a task would only add what was saved anyway
    own = set(network.state_dict())
    adapted = peft.PeftModel.from_pretrained(network, str(located.folder), config=config)
    # peft only warns of a weight that finds no layer, or of a layer that gets no weight.
    state = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    needed = {name.removeprefix(PREFIX) for name in state}
    stray = {name for name in saved.keys() - needed if name.replace(".base_layer", "") not in own}
    if unmatched := sorted(stray) or sorted(needed - saved.keys()):
        raise InputError(
            f"The weights of the adapter {located.folder} do not match the layers of "
            f"{type(network).__name__} ({listing(unmatched, 3)}). Merge it with "
            "`merge_and_unload`, and save the result."
        )
    return adapted.merge_and_unload(), missing


def _peft() -> Any:
    try:
        import peft
    except ImportError as error:
        raise InputError("Adapter folders need the peft package: pip install peft") from error
    return peft

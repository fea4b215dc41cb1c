"""What a user may decide about a head."""

# ruff: noqa: RUF009  (`_setting` returns a field, not a shared default)

from dataclasses import dataclass, fields
from typing import Any, Literal

from uqtool.errors import InputError
from uqtool.options.values import HEAD, Problem, flag, option

HeadName = Literal["vbll", "vbll-generative", "vc", "diffusion", "laplace", "temperature", "auto"]
PriorCentre = Literal["auto", "zero", "checkpoint"]
Hidden = Literal["auto", "none", "random", "trained", "variational"]
NoiseModel = Literal["auto", "gaussian", "student-t"]
VcObjective = Literal["full", "no-discriminator", "softmax"]
WeightPrior = Literal["auto", "learned", "gaussian"]


def _setting(
    default: Any, text: str, *heads: HeadName, task: Problem | None = None, least: float = 0
) -> Any:
    """Declare a field with its help, the heads and the task it applies to, and its minimum."""
    return option(default, text, HEAD, heads=heads, task=task, least=least)


@dataclass(frozen=True, kw_only=True)
class HeadSettings:
    """Each field is the `fit-head` option of that name. `auto` hands them to its candidates."""

    prior_centre: PriorCentre = _setting(
        "auto",
        "Centre the vbll prior on zero or on the checkpoint's own head; auto tries both.",
        "vbll",
        task="classification",
    )
    hidden: Hidden = _setting(
        "auto",
        "The layer between the features and a vbll head; on a table, auto adds boosted trees.",
        "vbll",
    )
    hidden_units: int = _setting(
        0, "Units in the hidden layer of vbll or vc; 0 takes the layer's own default.", "vbll", "vc"
    )
    noise: NoiseModel = _setting(
        "auto",
        "The regression noise, where student-t resists outliers; auto picks on held-out rows.",
        "vbll",
        "diffusion",
        task="regression",
    )
    vc_objective: VcObjective = _setting(
        "full",
        "Train vc in full, without its discriminators, or as a plain softmax on its projection.",
        "vc",
        task="classification",
    )
    vc_beta: float = _setting(
        0.03,
        "How hard vc pulls each class's latent points and its prior together.",
        "vc",
        task="classification",
    )
    latent_width: int = _setting(
        0,
        "Dimensions of vc's latent space; 0 takes one fewer than the classes, from 2 to 256.",
        "vc",
        task="classification",
    )
    weight_prior: WeightPrior = _setting(
        "auto",
        "The diffusion head's prior; auto is learned for numbers and gaussian for classes.",
        "diffusion",
    )
    diffusion_steps: int = _setting(
        8, "Steps in the diffusion sampler's discretised SDE.", "diffusion", least=1
    )
    weight_samples: int = _setting(
        0,
        "Weight samples that the diffusion head stores; 0 takes up to 256, as memory allows.",
        "diffusion",
    )
    guides: int = _setting(
        1,
        "Gaussians that guide the diffusion sampler; several can find several posterior modes.",
        "diffusion",
        task="regression",
        least=1,
    )
    prior_precision: float = _setting(
        0.0,
        "Fix the laplace prior's precision and add no temperature; 0 tunes both.",
        "laplace",
    )
    max_steps: int = _setting(
        0,
        "Cap the gradient steps of vc, diffusion or a hidden layer; 0 leaves it to the head.",
        "vbll",
        "vc",
        "diffusion",
    )
    time_budget: float = _setting(
        120.0, "Seconds that auto may spend; its first candidate always finishes.", "auto"
    )

    def head_settings(self) -> "HeadSettings":
        """Return these settings alone, from the options of a whole command."""
        return HeadSettings(**{f.name: getattr(self, f.name) for f in fields(HeadSettings)})


def check_settings(head: str, task: Problem | None, settings: HeadSettings) -> None:
    """Refuse settings that would have no effect. The task may be unknown yet."""
    for setting in fields(HeadSettings):
        if getattr(settings, setting.name) == setting.default:
            continue
        name = flag(setting.name)
        heads, only = setting.metadata["heads"], setting.metadata["task"]
        if head not in (*heads, "auto"):
            raise InputError(
                f"{name} has no effect on --head {head}. "
                f"Leave it out, or use --head {' or '.join(heads)}."
            )
        if task and only and task != only:
            raise InputError(f"{name} is for {only}, and this is {task}. Leave it out.")
    if settings.hidden == "trained" and task == "classification":
        raise InputError(
            "--hidden trained is for regression, and this is classification. "
            "Use --hidden random or variational."
        )
    _check_combination(head, settings)


def _check_combination(head: str, settings: HeadSettings) -> None:
    if settings.prior_centre == "checkpoint" and settings.hidden not in ("auto", "none"):
        raise InputError(
            f"--prior-centre checkpoint needs a linear head, not --hidden {settings.hidden}. "
            "Leave one of them out."
        )
    if head == "vbll" and settings.hidden == "none" and settings.hidden_units + settings.max_steps:
        option = "--hidden-units" if settings.hidden_units else "--max-steps"
        raise InputError(f"{option} has no effect with --hidden none. Leave one of them out.")
    if settings.vc_objective == "softmax" and settings.vc_beta != HeadSettings.vc_beta:
        raise InputError("--vc-beta has no effect with --vc-objective softmax. Leave it out.")
    if settings.latent_width == 1:
        raise InputError("--latent-width is 1, but must be 2 or more, or 0 for the default.")
    if 0 < settings.weight_samples < 8:
        raise InputError(
            f"--weight-samples {settings.weight_samples} is too few to measure a spread. "
            "Use 8 or more, or 0 for the default."
        )

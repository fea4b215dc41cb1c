"""Every head, by the name that users give it and by the kind that checkpoints store."""

from uqtool.errors import InputError
from uqtool.heads import calibrator  # noqa: F401  (for KINDS)
from uqtool.heads.auto import fit_auto
from uqtool.heads.base import Fitter, Head
from uqtool.heads.baselines import fit_temperature
from uqtool.heads.depth import folded  # noqa: F401  (for KINDS)
from uqtool.heads.diffusion.classifier import fit_diffusion_classifier
from uqtool.heads.diffusion.regression import fit_diffusion_regression
from uqtool.heads.laplace import fit_laplace_classifier, fit_laplace_regression
from uqtool.heads.trees.fit import fit_default
from uqtool.heads.vbll.generative import fit_generative
from uqtool.heads.vc import fit_vc
from uqtool.options.values import Problem

METHODS: dict[str, dict[Problem, Fitter]] = {
    "vbll": {"classification": fit_default, "regression": fit_default},
    "vbll-generative": {"classification": fit_generative},
    "vc": {"classification": fit_vc},
    "diffusion": {
        "classification": fit_diffusion_classifier,
        "regression": fit_diffusion_regression,
    },
    "laplace": {"classification": fit_laplace_classifier, "regression": fit_laplace_regression},
    "temperature": {"classification": fit_temperature, "regression": fit_temperature},
    "auto": {"classification": fit_auto, "regression": fit_auto},
}

# A head is found here once its module is imported, as those of METHODS are.
KINDS: dict[str, type[Head]] = {head.kind: head for head in Head.__subclasses__()}


def find_fitter(name: str, task: Problem) -> Fitter:
    if task not in METHODS[name]:
        suitable = ", ".join(other for other, tasks in METHODS.items() if task in tasks)
        raise InputError(f"--head {name} cannot do {task}. Use one of: {suitable}.")
    return METHODS[name][task]

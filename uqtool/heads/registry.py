"""Every head, by the name that users give it and by the kind that checkpoints store."""

from uqtool.errors import InputError
from uqtool.heads.auto import fit_auto
from uqtool.heads.base import Fitter, Head
from uqtool.heads.baselines import ConstantNoiseHead, SoftmaxHead, fit_temperature
from uqtool.heads.calibrator import CalibratorHead
from uqtool.heads.depth.folded import FoldedHead
from uqtool.heads.depth.head import DepthHead, VotedHead
from uqtool.heads.diffusion.classifier import DiffusionClassifierHead, fit_diffusion_classifier
from uqtool.heads.diffusion.regression import DiffusionRegressionHead, fit_diffusion_regression
from uqtool.heads.laplace import LaplaceHead, fit_laplace_classifier, fit_laplace_regression
from uqtool.heads.trees.baseline import BoostedClassifier, BoostedRegressor
from uqtool.heads.trees.classes import SubsetHead, TreeClassifierHead
from uqtool.heads.trees.fit import fit_default
from uqtool.heads.trees.numbers import TreeRegressionHead
from uqtool.heads.vbll.discriminative import DiscriminativeHead
from uqtool.heads.vbll.fit import PooledHead
from uqtool.heads.vbll.generative import GenerativeHead, fit_generative
from uqtool.heads.vbll.hidden.classifier import LayeredClassifierHead
from uqtool.heads.vbll.hidden.regression import LayeredRegressionHead
from uqtool.heads.vbll.hurdle import HurdleHead
from uqtool.heads.vbll.regression import RegressionHead
from uqtool.heads.vc import VcHead, fit_vc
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

KINDS: dict[str, type[Head]] = {
    head.kind: head
    for head in (
        BoostedClassifier,
        BoostedRegressor,
        HurdleHead,
        CalibratorHead,
        ConstantNoiseHead,
        DepthHead,
        DiffusionClassifierHead,
        DiffusionRegressionHead,
        DiscriminativeHead,
        FoldedHead,
        GenerativeHead,
        LaplaceHead,
        LayeredClassifierHead,
        LayeredRegressionHead,
        PooledHead,
        RegressionHead,
        SoftmaxHead,
        SubsetHead,
        TreeClassifierHead,
        TreeRegressionHead,
        VcHead,
        VotedHead,
    )
}


def find_fitter(name: str, task: Problem) -> Fitter:
    if task not in METHODS[name]:
        suitable = ", ".join(other for other, tasks in METHODS.items() if task in tasks)
        raise InputError(f"--head {name} cannot do {task}. Use one of: {suitable}.")
    return METHODS[name][task]

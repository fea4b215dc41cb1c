"""What a fit may leave out where a test does not depend on it. Every stage still runs.

A test or a module chooses with `pytest.mark.fits(NAME)`, and is otherwise fitted in full.
"""

from contextlib import contextmanager
from pkgutil import resolve_name

import pytest

# The boosted baseline is most of a table's fit, and only the default head builds on it. So under
# `--hidden none`, or any other head, this changes nothing but that baseline.
FEW_TREES = {
    "uqtool.heads.trees.boosting.MOST_ROUNDS": 20,
    "uqtool.heads.trees.boosting.FEWEST_ROUNDS": 20,
}
# For tests of what is read, written or refused, and never of how good a head is.
NO_SEARCH = FEW_TREES | {
    "uqtool.heads.baselines.PRIOR_VARIANCES": (1.0,),
    "uqtool.heads.binary.fit.PRIOR_VARIANCES": (10.0,),
    "uqtool.heads.binary.fit.CENTRED_VARIANCES": (1.0,),
    "uqtool.heads.binary.fit.PROBE_VARIANCES": (1.0,),
    "uqtool.heads.calibrator.BENDS": (0.03,),
    "uqtool.heads.calibrator.CLASS_SPREADS": (0.01,),
    "uqtool.heads.vbll.discriminative.PRIOR_VARIANCES": (10.0,),
    "uqtool.heads.vbll.discriminative.CENTRED_PRIOR_VARIANCES": (1.0,),
    "uqtool.heads.vbll.generative.SHRINKAGES": (0.3,),
    "uqtool.heads.vbll.hidden.classifier.PRIOR_VARIANCES": (10.0,),
    "uqtool.heads.vbll.hidden.random.STEPS": 2,
}
FITS = {
    "in full": {name: resolve_name(name) for name in NO_SEARCH},
    "with few trees": FEW_TREES,
    "with no search": NO_SEARCH,
}


@contextmanager
def fitting(how):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in FITS[how].items():
            patch.setattr(name, value)
        yield

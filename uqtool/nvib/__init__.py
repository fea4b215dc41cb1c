"""NVIB post-training regularisation (Fehr and Henderson, arXiv 2312.00662)."""

from uqtool.nvib.mass import PriorMass
from uqtool.nvib.model import IdentityCheck, Nvib, State, attach
from uqtool.nvib.search import Confirmation, SearchResult, Trial, search
from uqtool.nvib.taus import GROUPS, Setting, Tau, Taus

__all__ = [
    "GROUPS",
    "Confirmation",
    "IdentityCheck",
    "Nvib",
    "PriorMass",
    "SearchResult",
    "Setting",
    "State",
    "Tau",
    "Taus",
    "Trial",
    "attach",
    "search",
]

"""NVIB post-training regularisation (Fehr and Henderson, arXiv 2312.00662)."""

from uqtool.nvib.model import Nvib, attach
from uqtool.nvib.state import GROUPS, Setting, State, Tau, Taus

__all__ = ["GROUPS", "Nvib", "Setting", "State", "Tau", "Taus", "attach"]

"""Attaching NVIB to a whole model."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from uqtool import distributed
from uqtool.errors import InputError
from uqtool.memory import once_it_succeeds
from uqtool.nvib.attention import Call, prior_log_odds
from uqtool.nvib.fold import natural_bias
from uqtool.nvib.layer import LAYER_ATTRIBUTE, Layer, Observer
from uqtool.nvib.observers import PriorMass, RealTokens
from uqtool.nvib.sites import survey
from uqtool.nvib.state import (
    GROUPS,
    Moments,
    Prior,
    Setting,
    State,
    Tau,
    Taus,
    Tuned,
    from_tensors,
    to_tensors,
)


def attach(
    model: Any, run: Callable[[], object] | None = None, *, plain_only: bool = False
) -> "Nvib":
    """Give the attention layers that `run` reaches an NVIB form, at identity.

    `run` calls the model on any input; a text model on the CPU needs none. The model is changed
    in place and called as before. Its state dict stays the same; if that changes, attach again.
    """
    if any(hasattr(module, LAYER_ATTRIBUTE) for module in model.modules()):
        raise InputError(f"NVIB is already attached to this {type(model).__name__}. Detach it.")
    run = run or (lambda: model(**model.dummy_inputs))
    found, passed_over = survey(model, run, plain_only=plain_only)
    layers = []
    for group in GROUPS:
        sites = [site for site in found if site.group == group]
        named = [getattr(site.module, "layer_idx", None) for site in sites]
        places = tuple(number if own is None else own for number, own in enumerate(named))
        for number, site in enumerate(sites):
            layers.append(Layer(site, number, places))
            setattr(site.module, LAYER_ATTRIBUTE, layers[-1])
    return Nvib(model, layers, passed_over)


class Nvib:
    """The controls of an attached model: its prior, its state and measurements of both."""

    def __init__(self, model: nn.Module, layers: list[Layer], passed_over: list[str]) -> None:
        self._model = model
        self.layers, self.passed_over = layers, passed_over
        self._priors: dict[str, Prior] = {}
        self._state: State = Taus()
        self._observer: Observer | None = None

    @property
    def layer_counts(self) -> dict[str, int]:
        """The number of rewritten layers in each group that the model has."""
        return dict(Counter(layer.group for layer in self.layers))

    @property
    def groups(self) -> tuple[str, ...]:
        return tuple(self.layer_counts)

    @property
    def taus(self) -> State:
        return self._state

    @taus.setter
    def taus(self, state: State) -> None:
        if not (isinstance(state, Taus) and state.is_identity):
            self._require_prior()
        self._state = state
        self._configure()

    @contextmanager
    def using(self, state: State) -> Iterator[None]:
        """Set the taus, or the tuned numbers, for the length of a `with` block."""
        before, self.taus = self.taus, state
        try:
            yield
        finally:
            self.taus = before

    def detach(self) -> None:
        """Leave the model as it was before `attach`."""
        for layer in self.layers:
            layer.configure(None, Tau(), None)
            delattr(layer.site.module, LAYER_ATTRIBUTE)
        self.layers = []

    @torch.no_grad()
    def check_identity(self, run: Callable[[], Tensor]) -> float:
        """Return the largest change at identity. Refuse more than rounding, or an idle layer.

        `run` calls the model on a real batch and returns its logits or features.
        """
        ran: set[str] = set()
        with self.using(Taus()):
            stock = run()
            with self.observing(lambda layer, *_: ran.add(layer.name)):
                rewritten = run()
        model = type(self._model).__name__
        if idle := [layer.name for layer in self.layers if layer.name not in ran]:
            raise InputError(
                f"Attention layers {', '.join(idle)} of {model} did not run. "
                "Check with a batch that reaches the whole model."
            )
        difference = float((rewritten.float() - stock.float()).abs().max())
        rounding = max(1e-4, 16 * torch.finfo(next(self._model.parameters()).dtype).eps)
        if not difference <= rounding * float(stock.abs().max()):
            raise InputError(
                f"With NVIB at identity, the output of {model} moved by {difference:.3g}. "
                "Call model.eval(); if it still moves, this variant's attention is not supported."
            )
        return difference

    @contextmanager
    def estimate_prior(self, *, sharded: bool = False) -> Iterator[None]:
        """Estimate the prior from the forward passes in the `with` block, which run at identity.

        With `sharded`, each process runs its own rows, or none, and all get the prior of them all.
        Inside `generate` nothing marks the rows that have ended, so pass generations as labels.
        """
        moments = {layer.name: Moments() for layer in self.layers}

        def observe(layer: Layer, call: Call, inputs: Tensor | None) -> None:
            if inputs is not None:
                part = Moments.of(inputs[real.new_keys(layer.group, call)], layer.site.scaling)
                once_it_succeeds(partial(moments[layer.name].merge, part))

        with self.using(Taus()), self.observing(observe) as real:
            yield
        if sharded:  # merged in the order of the ranks, so that all agree to the last bit
            moments, *others = distributed.shared_out(distributed.processes(), lambda _: [moments])
            for other, name in itertools.product(others, moments):
                moments[name].merge(other[name])
        self._priors = {name: each.prior(name) for name, each in moments.items()}
        self._configure()

    def prior_tensors(self) -> dict[str, Tensor]:
        """Return the prior as a flat dict of float64 tensors, ready for safetensors."""
        self._require_prior()
        return to_tensors(self._priors)

    def load_prior(self, tensors: Mapping[str, Tensor]) -> None:
        self._priors = from_tensors(Prior, tensors, self._sizes())
        self._configure()

    def load_tuned(self, tensors: Mapping[str, Tensor]) -> None:
        self.taus = from_tensors(Tuned, tensors, self._sizes())

    @contextmanager
    def measure(self) -> Iterator[PriorMass]:
        """Record the prior mass of the forward passes in the `with` block, at the current taus."""
        self._require_prior()
        mass = PriorMass()

        def observe(layer: Layer, call: Call, _: Tensor | None) -> None:
            prior, key = layer.prior, layer.folded.prior
            assert prior is not None and key is not None
            seen = prior_log_odds(call, key), real.queries(layer.group, call)
            once_it_succeeds(partial(mass.record, layer.name, *seen, float(prior.eps), key.offset))

        with self.observing(observe) as real:
            yield mass

    def solve(
        self, settings: Mapping[str, Setting], run: Callable[[], object], *, passes: int = 1
    ) -> Taus:
        """Return taus that give each group its setting on the batches that `run` runs.

        Attention to the prior changes what later layers read, so one pass lands near the wanted
        mass and each further pass nearer. With no mass wanted, `run` is not called.
        """
        taus = Taus.of({group: Tau(math.inf, each.tau_sigma) for group, each in settings.items()})
        for _ in range(passes if any(each.prior_mass for each in settings.values()) else 0):
            with self.using(taus), self.measure() as mass:
                run()
            taus = Taus.of(
                {
                    group: Tau(mass.tau_alpha_for(group, each.prior_mass), each.tau_sigma)
                    for group, each in settings.items()
                }
            )
        return taus

    def mean_taus(self, state: State) -> Taus:
        """Return the taus, or describe tuned numbers by their means over each group."""
        if isinstance(state, Taus):
            return state
        found = defaultdict(list)
        for layer in self.layers:
            prior, tuned = self._priors[layer.name], state[layer.name]
            natural = natural_bias(prior, tuned.token_var, 1 / layer.site.scaling)
            log_sigma = (tuned.token_var / prior.var).log().nanmean() / 2
            found[layer.group].append([(natural - tuned.bias.mean()) / prior.eps, log_sigma.exp()])
        return Taus.of({g: Tau(*torch.tensor(x).mean(dim=0).tolist()) for g, x in found.items()})

    def _sizes(self) -> dict[str, tuple[int, int]]:
        return {layer.name: (layer.width, layer.site.heads) for layer in self.layers}

    def _require_prior(self) -> None:
        if not self._priors:
            raise InputError("NVIB has no prior yet. Use estimate_prior or load_prior first.")

    def _configure(self) -> None:
        if not self.layers:
            raise InputError("NVIB was detached from this model. Attach it again.")
        state = self._state
        for layer in self.layers:
            setting = state[layer.group] if isinstance(state, Taus) else state[layer.name]
            layer.configure(self._priors.get(layer.name), setting, self._observer)

    @contextmanager
    def observing(self, observer: Observer) -> Iterator[RealTokens]:
        """Yield what tells real tokens from padding, while `observer` sees each layer's calls."""
        if self._observer is not None:
            raise InputError("NVIB is already measuring. End that `with` block first.")
        real, model, self._observer = RealTokens(), self._model, observer
        with ExitStack() as hooks, torch.no_grad():
            hooks.callback(self._configure)
            hooks.callback(setattr, self, "_observer", None)
            self._configure()
            if "cross" in self.groups:
                before = model.register_forward_pre_hook(real.before_seq2seq, with_kwargs=True)
                hooks.enter_context(before)
                hooks.enter_context(model.register_forward_hook(real.after_seq2seq))
            yield real

"""Folding a layer's prior, setting and weights into the constants of ordinary attention.

The symbols are those of docs/nvib-method.md (Fehr and Henderson, arXiv 2312.00662).
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear

from uqtool.nvib.projections import Projection
from uqtool.nvib.sites import Site
from uqtool.nvib.state import Prior, Tau, Tuned
from uqtool.nvib.tracing import Source


@dataclass(frozen=True)
class Blur:
    """What the tokens' variance adds."""

    gate: Tensor  # (width,) g
    bias_weights: Tensor  # (width,) (1 − g) / 2s
    query_map: Tensor  # (heads, head_dim, head_dim) Mᵀ
    usual_bias: Tensor  # () the mean of c_j under the prior

    def key_bias(self, z: Tensor) -> Tensor:  # (..., width) -> (...)
        """Return c_j, in float32 or wider: it is added to scores and can be in the hundreds."""
        z = z.to(self.bias_weights.dtype)
        return (z * z) @ self.bias_weights


@dataclass(frozen=True)
class PriorKey:
    """The prior as one more key and value."""

    key: Tensor  # (heads, head_dim, 1) k_0 / s, in float32 or wider
    value: Tensor  # (heads, 1, head_dim) v_0
    query_map: Tensor  # (heads, head_dim, head_dim) (M^p)ᵀ
    base_bias: Tensor  # (heads or 1, 1, 1) c_0 at tau_alpha = 0
    offset: float  # eps · tau_alpha, so c_0 = base_bias − offset

    @property
    def is_attended(self) -> bool:
        return self.offset < math.inf


@dataclass(frozen=True)
class Folded:
    """A layer's constants. With neither part, it is the identity."""

    blur: Blur | None = None
    prior: PriorKey | None = None


# Constants made in inference mode could not serve a later pass that takes gradients.
@torch.inference_mode(False)
def fold(prior: Prior, setting: Tau | Tuned, site: Site) -> Folded:
    """Return the constants, on the weights' device and in their dtype unless noted.

    They carry gradients only while the setting is being fitted.
    """
    with torch.set_grad_enabled(isinstance(setting, Tuned) and setting.bias.requires_grad):
        return _fold(prior, setting, site)


def _fold(prior: Prior, setting: Tau | Tuned, site: Site) -> Folded:
    device, dtype = site.key.linear.weight.device, site.key.linear.weight.dtype
    wide = torch.promote_types(dtype, torch.float32)
    s = 1 / site.scaling
    token_var = setting.token_var if isinstance(setting, Tuned) else prior.var * setting.sigma**2
    gate, prior_gate = s / (s + token_var), s / (s + prior.var)
    if isinstance(setting, Tuned):
        mean, base_bias, offset = setting.mean, setting.bias, 0.0
    else:
        mean, base_bias = prior.mu, natural_bias(prior, token_var, s)
        offset = math.inf if setting.alpha == math.inf else float(prior.eps) * setting.alpha

    def widen(tensor: Tensor) -> Tensor:
        return tensor.to(device=device, dtype=wide)

    def widened(source: Source) -> Projection:
        weight, bias = source.projection()
        return Projection(widen(weight), None if bias is None else widen(bias))

    def by_head(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (len(key.weight) // site.head_dim, -1))

    def for_query_heads(tensor: Tensor) -> Tensor:
        return tensor.repeat_interleave(site.heads // len(tensor), dim=0)

    key, value = widened(site.key), widened(site.value)
    key_weight, value_weight = by_head(key.weight), by_head(value.weight)
    prior_key, prior_value = (by_head(linear(widen(prior_gate * mean), *x)) for x in (key, value))
    if site.key.norm is not None:
        prior_key = site.key.normalised(prior_key)
        power = linear(widen(prior.mu), *key).square() + key.weight.square() @ widen(prior.var)
        key_weight = key_weight * _norm_gain(site.key, by_head(power))[..., None]

    def query_map(gate: Tensor) -> Tensor:
        return for_query_heads((key_weight * widen(1 - gate)) @ value_weight.mT).to(dtype)

    as_key = PriorKey(
        key=for_query_heads(prior_key)[:, :, None] * site.scaling,
        value=for_query_heads(prior_value)[:, None, :].to(dtype),
        query_map=query_map(prior_gate),
        base_bias=widen(base_bias).reshape(-1, 1, 1),
        offset=offset,
    )
    if isinstance(setting, Tau) and setting.sigma == 0:
        return Folded(prior=as_key)
    weights = (1 - gate) / (2 * s)
    usual = widen(weights @ (prior.var + prior.mu.square()))
    return Folded(Blur(widen(gate).to(dtype), widen(weights), query_map(gate), usual), as_key)


def natural_bias(prior: Prior, token_var: Tensor, s: float) -> Tensor:
    """Return c_0 at tau_alpha = 0."""
    gate, prior_gate = s / (s + token_var), s / (s + prior.var)
    return (
        prior.log_alpha
        - (prior_gate * prior.mu.square()).sum() / (2 * s)
        + (prior_gate.log() - gate.log()).sum() / 2
    )


def _norm_gain(key: Source, power: Tensor) -> Tensor:  # (key_heads, head_dim), both
    """Return the norm's slope on keys of the usual length, whose mean squares are `power`."""
    signs = 1 - 2 * (torch.arange(power.shape[1], device=power.device) % 2)
    usual = power.mean(dim=1, keepdim=True).sqrt() * signs
    return (key.normalised(usual) - key.normalised(-usual)) / (2 * usual)

"""NVIB attention in its folded form, on fused kernels.

Axes: rows, heads, queries, keys, head_dim. `flat` tensors are (heads, rows * queries, ·), which
is a view of what a projection returns and lets one batched product serve every head.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from uqtool.nvib.fold import Folded, PriorKey
from uqtool.nvib.redirect import allowed

# The kernel behind scaled_dot_product_attention on the CPU. Called directly, it also returns
# the log-sum-exp, and takes a float32 bias together with the causal flag.
_CPU_KERNEL = getattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu", None)

# Three bfloat16 numbers hold the mantissa of one float32.
_PIECES = 3
# Pieces are divided by this power of two, which keeps large scores inside float16's range.
_PIECE_UNIT = 64.0


@dataclass(frozen=True)
class Call:
    """One call of an attention layer, with keys and values projected from gated inputs."""

    query: Tensor  # (rows, heads, queries, head_dim)
    key: Tensor  # (rows, key_heads, keys, head_dim)
    value: Tensor  # as key, but for its last axis
    scaling: float
    unrotated_query: Tensor  # the query before rotary positions, if the layer has them
    key_bias: Tensor | None = None  # (rows, 1, 1, keys) c_j
    mask: Tensor | None = None  # (rows, 1, queries, keys), true to attend or additive
    position_bias: Tensor | None = None  # (1, heads, queries, keys)
    causal: bool = False  # only with no mask, and as many queries as keys
    scores: Tensor | None = None  # (rows, heads, queries, keys) if the module made them, masked
    cap: float | None = None  # of a score, by tanh
    sinks: Tensor | None = None  # (heads,) the scores of a key that has no value
    is_self_causal: bool = False  # each query's own token is among the last keys

    def row(self, index: int) -> "Call":
        names = ("query", "key", "value", "unrotated_query", "key_bias", "mask", "position_bias")
        parts = {name: getattr(self, name) for name in names}
        batched = {name: part for name, part in parts.items() if part is not None and len(part) > 1}
        return replace(self, **{name: part[index : index + 1] for name, part in batched.items()})


def attend(call: Call, folded: Folded) -> Tensor:  # (rows, queries, heads, head_dim)
    """Return Σ A_j v_j + [(1 − A_0) M + A_0 M^p] q over the prior and the tokens."""
    prior = folded.prior if folded.prior is not None and folded.prior.is_attended else None
    query = _flat(call.unrotated_query)
    if found := _with_log_sum_exp(call):
        tokens, log_sum_exp = found
        output = _flat(tokens)
        if folded.blur is not None:
            output.baddbmm_(query, folded.blur.query_map)
        if call.sinks is not None:
            kept = _flat((log_sum_exp - call.sinks[:, None]).sigmoid()[..., None])
            output = output * kept.to(output.dtype)
        if prior is not None:
            log_odds = _prior_score(query, prior, prior.offset).sub_(_rivals(call, log_sum_exp))
            from_prior = torch.baddbmm(prior.value, query, prior.query_map)
            output.lerp_(from_prior, log_odds.sigmoid_().to(output.dtype))
    else:
        score = None if prior is None else _prior_score(query, prior, prior.offset)
        output, mass = _extra_channel_attention(call, score)
        if folded.blur is not None:
            output = output + (1 - mass) * (query @ folded.blur.query_map)
        if prior is not None:
            output = output + mass * torch.baddbmm(prior.value, query, prior.query_map)
    return output.transpose(0, 1).unflatten(0, (call.query.shape[0], -1))


@torch.no_grad()
def prior_log_odds(call: Call, prior: PriorKey) -> Tensor:  # (rows, queries, heads)
    """Return score_0 − L at tau_alpha = 0, so that A_0 = sigmoid(this − eps · tau_alpha)."""
    rows = len(call.query)
    if found := _with_log_sum_exp(call):
        _, log_sum_exp = found
    else:
        log_sum_exp = torch.cat([_dense_attention(call.row(row))[1] for row in range(rows)])
    score = _prior_score(_flat(call.unrotated_query), prior, offset=0.0)
    return (score - _rivals(call, log_sum_exp))[..., 0].T.unflatten(0, (rows, -1))


def _rivals(call: Call, log_sum_exp: Tensor) -> Tensor:
    """Return, flat, what the prior's score must pass to get half of the attention."""
    if call.sinks is not None:
        log_sum_exp = torch.logaddexp(log_sum_exp, call.sinks[:, None].to(log_sum_exp))
    if call.scores is not None and call.is_self_causal:
        # ALiBi's terms count from anywhere, even from the last key, so the prior takes that of the
        # query's own token.
        queries = call.query.shape[2]
        own = call.scores[..., -queries:].diagonal(dim1=2, dim2=3)
        content = (call.query * call.key[:, :, -queries:]).sum(dim=3) * call.scaling
        log_sum_exp = log_sum_exp - torch.where(allowed(own), own - content, 0)
    return _flat(log_sum_exp[..., None])


def _flat(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1).flatten(1, 2)


def _prior_score(flat_query: Tensor, prior: PriorKey, offset: float) -> Tensor:
    # A row times a matrix is four times as quick as a matrix times a column.
    scores = torch.bmm(prior.key.mT, flat_query.to(prior.key.dtype).mT).mT
    return scores + (prior.base_bias - offset)


def _with_log_sum_exp(call: Call) -> tuple[Tensor, Tensor] | None:
    """Return attention over the tokens and its log-sum-exp, unless the public kernel must run."""
    is_special = any(each is not None for each in (call.scores, call.cap, call.sinks))
    if is_special or call.key.shape[-1] != call.value.shape[-1]:  # no fused kernel could serve it
        return _dense_attention(call)
    return _cpu_attention(call) if _suits_cpu_kernel(call) else None


def _suits_cpu_kernel(call: Call) -> bool:
    # The kernel's log-sum-exp has no gradient, and no counterpart in ONNX.
    if torch.compiler.is_compiling():
        return False
    differentiated = torch.is_grad_enabled() and any(
        tensor.requires_grad for tensor in (call.query, call.key, call.value)
    )
    # Called directly, it would misread vectors whose numbers are not side by side.
    unit_stride = all(tensor.stride(-1) == 1 for tensor in (call.query, call.key, call.value))
    return _CPU_KERNEL is not None and call.query.is_cpu and unit_stride and not differentiated


def _add_masks(mask: Tensor | None, *biases: Tensor | None) -> Tensor | None:
    """Join the mask and the biases. List the smallest first, so that only the last sum is large."""
    total = mask
    for bias in biases:
        if total is None:
            total = bias
        elif bias is not None:
            is_boolean = total.dtype == torch.bool
            total = torch.where(total, bias, -math.inf) if is_boolean else total + bias
    return total


def _cpu_attention(call: Call) -> tuple[Tensor, Tensor]:
    """Return attention over the tokens alone, and its log-sum-exp (rows, heads, queries)."""
    assert _CPU_KERNEL is not None
    rows, heads, queries, _ = call.query.shape
    if call.position_bias is not None:
        # T5 keeps its heads innermost, a layout that the sum would inherit and the kernel copy.
        call = replace(call, position_bias=call.position_bias.contiguous())
        if call.mask is None and call.key_bias is not None and rows > 1 and queries > 1:
            # Without a mask, stock attention shares one bias between the rows. Adding the key
            # bias a row at a time keeps ours as small.
            parts = (_cpu_attention(call.row(row)) for row in range(rows))
            outputs, sums = zip(*parts, strict=True)
            joined = torch.cat([each.transpose(1, 2) for each in outputs])
            return joined.transpose(1, 2), torch.cat(sums)

    bias = _add_masks(call.mask, call.key_bias, call.position_bias)
    if bias is not None and bias.dtype == torch.bool:
        bias = torch.where(bias, call.query.new_zeros(()), -math.inf)
    query, key_heads = call.query, call.key.shape[1]
    # When decoding, the query heads that share a key head pass as its queries and read it once.
    packed = queries == 1 and key_heads < heads and call.position_bias is None
    if packed:
        query = query.reshape(rows, key_heads, heads // key_heads, -1)
    output, log_sum_exp = _CPU_KERNEL.default(
        query, call.key, call.value, 0.0, call.causal, attn_mask=bias, scale=call.scaling
    )
    if packed:
        return output.reshape(rows, heads, 1, -1), log_sum_exp.reshape(rows, heads, 1)
    return output, log_sum_exp


def _extra_channel_attention(call: Call, prior_score: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return flat Σ A_j v_j over the tokens, and flat A_0, from the public kernel alone.

    Eight more channels carry c_j in the keys and the prior's score in the queries, each against
    a constant on the other side. The prior is key 0, and its value marks one channel.
    """
    rows, heads, queries, head_dim = call.query.shape
    query, key, value = (pad(each, (0, 8)) for each in (call.query, call.key, call.value))
    bias_channels = slice(head_dim, head_dim + _PIECES)
    prior_channels = slice(head_dim + _PIECES, head_dim + 2 * _PIECES)
    if call.key_bias is not None:
        query[..., bias_channels] = _PIECE_UNIT
        key[..., bias_channels] = _split(call.key_bias.mT / call.scaling, key.dtype)

    mask, causal = call.mask, call.causal
    if call.position_bias is not None:
        # T5 keeps its heads innermost, and CUDA's fused kernels need the keys there.
        mask, causal = _add_masks(_causal_mask(call), call.position_bias.contiguous()), False
    if prior_score is not None:
        score = prior_score.unflatten(1, (rows, queries)).transpose(0, 1)
        query[..., prior_channels] = _split(score / call.scaling, query.dtype)
        key, value = pad(key, (0, 0, 1, 0)), pad(value, (0, 0, 1, 0))
        key[:, :, 0, prior_channels] = _PIECE_UNIT
        value[:, :, 0, head_dim] = 1
        if mask is not None:
            mask = pad(mask, (1, 0), value=mask.dtype == torch.bool)
        elif causal:
            query = pad(query, (0, 0, 1, 0))  # a spare first query keeps the diagonal in place

    if key.shape[1] < heads:
        key, value = (each.repeat_interleave(heads // key.shape[1], dim=1) for each in (key, value))
    output = scaled_dot_product_attention(
        query, key, value, attn_mask=mask, is_causal=causal, scale=call.scaling
    )
    output = _flat(output[:, :, -queries:])
    return output[..., :head_dim], output[..., head_dim : head_dim + 1]


def _split(number: Tensor, dtype: torch.dtype) -> Tensor:  # (..., 1) -> (..., pieces)
    """Return pieces in `dtype` that add up to `number` / _PIECE_UNIT."""
    limit = torch.finfo(dtype).max
    rest = (number / _PIECE_UNIT).clamp(-limit, limit)
    pieces = []
    for _ in range(_PIECES):
        pieces.append(rest.to(dtype))
        rest = rest - pieces[-1]
    return torch.cat(pieces, dim=-1)


def _causal_mask(call: Call) -> Tensor | None:
    """Return the call's mask, spelling out the causal flag."""
    if not call.causal:
        return call.mask
    positions = torch.arange(call.query.shape[2], device=call.query.device)
    return positions[:, None] >= positions


def _dense_attention(call: Call) -> tuple[Tensor, Tensor]:
    """Return what `_cpu_attention` does, from a whole matrix of scores."""
    scores, key, value = call.scores, call.key, call.value
    if (repeats := call.query.shape[1] // key.shape[1]) > 1:
        key, value = (each.repeat_interleave(repeats, dim=1) for each in (key, value))
    if scores is None:
        scores = call.query @ key.mT * call.scaling
        scores = scores if call.cap is None else (scores / call.cap).tanh() * call.cap
        if (mask := _causal_mask(call)) is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, scores.new_zeros(()), torch.finfo(scores.dtype).min)
        scores = _add_masks(mask, call.position_bias, scores)
    assert scores is not None
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    scores = scores if call.key_bias is None else scores + call.key_bias
    weights = scores.softmax(dim=-1)
    # The largest score's weight gives the log-sum-exp without another exponential.
    return weights.to(value.dtype) @ value, scores.amax(dim=-1) - weights.amax(dim=-1).log()

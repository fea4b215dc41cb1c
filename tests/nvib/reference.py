"""The slow definition of NVIB attention, with every head working at the model's width."""

import math
from contextlib import ExitStack, contextmanager

import torch

from uqtool.nvib import Taus
from uqtool.nvib.sites import survey


def denoising_attention(query, z, weights, prior, setting, s, bias, score_tokens, norm, sinks):
    """Return the output (rows, heads, queries, head_dim) and A_0.

    `score_tokens` takes the tokens' keys before any rotation, and `norm` keys of all key heads.
    """
    rows, heads, _, head_dim = query.shape
    w_k, b_k, w_v, b_v = (x.unflatten(0, (len(weights[0]) // head_dim, -1)) for x in weights)
    is_tuned = hasattr(setting, "token_var")
    token_var = setting.token_var if is_tuned else prior["var"] * setting.sigma**2
    mu = torch.cat([(setting.mean if is_tuned else prior["mu"]).expand(rows, 1, -1), z], dim=1)
    var = torch.cat([prior["var"][None], token_var.expand(z.shape[1], -1)])

    keys = torch.einsum("hdw,bjw->bjhd", w_k, s * mu / (s + var)) + b_k
    if norm is not None:
        keys = norm(keys)
        power = (w_k @ prior["mu"] + b_k).square() + w_k.square() @ prior["var"]
        usual = power.mean(1, keepdim=True).sqrt() * (-1) ** torch.arange(head_dim)
        ends = norm(torch.stack([usual, -usual])[None])[0]
        w_k = w_k * ((ends[0] - ends[1]) / (2 * usual))[..., None]
    keys = keys.transpose(1, 2)
    w_k, w_v, b_v = (each.repeat_interleave(heads // len(each), 0) for each in (w_k, w_v, b_v))
    prior_key = keys[:, :, :1].repeat_interleave(heads // keys.shape[1], 1)
    for_prior, for_tokens = bias
    scores = [query @ prior_key.mT / s + for_prior, score_tokens(keys[:, :, 1:]) + for_tokens]
    scores = torch.cat(scores, dim=3)

    log_alpha = torch.cat([prior["log_alpha"].expand(rows, 1), z.square().sum(-1) / (2 * s)], 1)
    constant = log_alpha - (mu.square() / (s + var)).sum(-1) / 2 - (s + var).log().sum(-1) / 2
    constant = constant[:, None].repeat(1, heads, 1)
    if is_tuned:  # a pseudo-count for each head
        constant[..., 0] = setting.bias - (s + token_var).log().sum() / 2
    else:  # only differences matter, so the tokens' offset moves to the prior, and may be infinite
        constant[..., 0] -= prior["eps"] * setting.alpha
    scores = scores + constant[:, :, None]
    if sinks is not None:  # with the constant that a token drawn from the prior has on average
        power = prior["var"] + prior["mu"].square()
        usual = (power / s - power / (s + token_var) - (s + token_var).log()).sum() / 2
        scores = torch.cat([scores, (sinks + usual)[:, None, None].expand_as(scores[..., :1])], 3)
    # A padded query may have nothing to attend to.
    attention = scores.softmax(-1).nan_to_num()[..., : mu.shape[1]]

    u = torch.einsum("bhqd,hdw->bhqw", query, w_k)
    denoised = attention @ (var / (s + var)) * u + attention @ (s * mu / (s + var))[:, None]
    values = torch.einsum("bhqw,hdw->bhqd", denoised, w_v)
    return values + b_v[:, None] * attention.sum(-1, keepdim=True), attention[..., 0]


def probe(source, z):
    """Read a linear layer's weight and bias from what it does."""
    width = z.shape[-1]
    with torch._C.DisableTorchFunction():  # or a stand-in's hooks would see it
        bias = source.select(source.linear.forward(z.new_zeros(1, width)), -1)
        weight = (source.select(source.linear.forward(torch.eye(width).to(z)), -1) - bias).T
    return weight, bias[0] + (0 if source.offset is None else source.offset)


class SlowLayer:
    """Answers a stock module's kernel calls from the definition. Keeps its z and A_0."""

    def __init__(self, hooks, site, prior, setting):
        self.site, self.prior, self.setting, self.made = site, prior, setting, {}
        site.redirect(hooks, self.attend)
        hooks.enter_context(site.module.register_forward_pre_hook(self.enter))
        hooks.enter_context(site.value.linear.register_forward_pre_hook(self.read))
        for last in {self.last(each) for each in (site.query, site.key) if each}:
            hooks.enter_context(last.register_forward_hook(self.cut))

    def last(self, source):
        return source.linear if source.norm is None else source.norm

    def enter(self, *_):
        torch.set_grad_enabled(True)
        self.made.clear()

    def read(self, _, args):
        self.z = args[0].detach()

    def cut(self, layer, args, output):
        if self.site.by_hand and layer in self.made:  # it projects positions too
            return output
        if self.site.by_hand and layer is self.site.key.linear:
            output = self.with_denoised_keys(args[0], output)
        self.made[layer] = output.detach().requires_grad_()
        return self.made[layer].clone()

    def with_denoised_keys(self, z, output):
        """A position term that reads the keys must read those of the definition."""
        key, s, setting = self.site.key, 1 / self.site.scaling, self.setting
        is_tuned = hasattr(setting, "token_var")
        var = setting.token_var if is_tuned else self.prior["var"] * setting.sigma**2
        columns, output = key.select(torch.arange(output.shape[-1]), 0), output.clone()
        output[..., columns] = key.linear.forward((s * z / (s + var)).to(z))[..., columns]
        return output

    def rotations(self, key):  # (rows, key_heads, keys, head_dim, head_dim)
        """Read what the module does to each key from autograd, whatever its rotary code."""
        if self.site.query is None:  # the keys are as they were made
            return None
        made, rows = self.made[self.last(self.site.key)], []
        for column in key.unbind(-1):
            (gradient,) = torch.autograd.grad(column.sum(), made, retain_graph=True)
            rows.append(self.site.key.as_heads(gradient, key))
        return torch.stack(rows, dim=-2)

    def norm(self, keys):  # (rows, tokens, key_heads, head_dim)
        source = self.site.key
        if source.heads_first:
            return source.norm.forward(keys.transpose(1, 2)).transpose(1, 2)
        whole = source.norm_width != keys.shape[-1]
        return source.norm.forward(keys.flatten(2) if whole else keys).reshape(keys.shape)

    def attend(self, call):
        site, rotations = self.site, self.rotations(call.key)
        call = call._replace(query=call.query.to(call.value), key=call.key.to(call.value))
        torch.set_grad_enabled(False)
        rows, heads, queries, head_dim = call.query.shape
        self.z = self.z.reshape(rows, -1, self.z.shape[-1])
        bias = call.mask
        if bias is None:
            bias = torch.ones(queries, self.z.shape[1], dtype=torch.bool)
            bias = bias.tril() if site.group == "decoder" else bias
        if bias.dtype == torch.bool:
            bias = torch.where(bias, 0.0, -math.inf)
        if call.options.get("position_bias") is not None:
            bias = bias + call.options["position_bias"]
        own, cap = 0, call.options.get("softcap")
        if site.by_hand:  # whatever the module adds to the product
            bias = call.options["scores"] - call.query @ call.key.mT * call.scaling
            if site.group == "decoder":
                own = bias.diagonal(dim1=2, dim2=3)[..., None]
                own = own.where(own > -1e30, 0)

        if head_dim > site.head_dim:  # latent attention's rotated channels
            (query, turned), (_, others) = (x.tensor_split([site.head_dim], 3) for x in call[:2])
            bias, call = bias + turned @ others.mT * call.scaling, call._replace(query=query)

        def score_tokens(keys):
            keys = keys if rotations is None else (rotations @ keys[..., None])[..., 0]
            keys = keys.repeat_interleave(heads // keys.shape[1], 1)
            scores = call.query @ keys.mT * (call.scaling or head_dim**-0.5)
            return scores if cap is None else cap * torch.tanh(scores / cap)

        query = call.query
        if site.query is not None:
            query = site.query.as_heads(self.made[self.last(site.query)], query)
        weights = (*probe(site.key, self.z), *probe(site.value, self.z))
        output, self.mass = denoising_attention(
            query, self.z, weights, self.prior, self.setting, 1 / site.scaling, (own, bias),
            score_tokens, None if site.key.norm is None else self.norm, call.options.get("s_aux"),
        )  # fmt: skip
        return output.transpose(1, 2)


def slow_nvib(model, prior, state, run):
    """Run a model by the definition, and yield its layers by name."""
    return slow_sites(survey(model, run)[0], prior, state)


@contextmanager
def slow_sites(sites, prior, state):
    layers = {}
    with ExitStack() as hooks, torch.no_grad():
        for site in sites:
            name = f"{site.group}.{sum(x.site.group == site.group for x in layers.values())}"
            moments = {each: prior[f"{name}.{each}"] for each in ("mu", "var", "log_alpha", "eps")}
            setting = state[site.group if isinstance(state, Taus) else name]
            layers[name] = SlowLayer(hooks, site, moments, setting)
        yield layers

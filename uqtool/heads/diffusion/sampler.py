"""An implicit weight prior and a diffusion sampler for its posterior.

Reconstructed from the description in arXiv 2408.03746, without its code or equations.

Weights are g(ω) with ω ~ N(0, I). The prior over paths is a discretised Ornstein–Uhlenbeck SDE,
ω' = √(1 − a)·ω + √a·ε. The sampler adds two controls to it: the one that would end the path exactly
on a diagonal Gaussian guide q, and a score network R for what the guide misses. Then

    KL(sampler ‖ prior) = E[log q(ω) − log N(ω; 0, I) + Σ_steps ‖R‖²/2]

Independent problems are trained in step. Axes: (fits, guides, paths, outputs, columns).
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus
from torch.special import ndtri

from uqtool.heads.core.solvers import Draws

KNOTS = (0.5, 1.0, 1.5, 2.0, 2.5, 3.0)
QUANTILES = 512  # on which the generator's variance is normalised
SCORE_UNITS = 32
LARGEST_LAST_STEP = 0.1


class PriorNetwork:
    """g(ω) ∝ ω·exp(Σ_i softplus(θ_i)·sigmoid(4(|ω| − t_i))), with unit variance.

    One odd, increasing network serves every weight, and spans Gaussian to sparse priors.
    A free network would memorise the best-fitting weights and collapse the posterior on them.
    """

    def __init__(self, fits: int, device: torch.device, *, learned: bool) -> None:
        self.gains = torch.full((fits, len(KNOTS), 1), -3.0, device=device)  # θ
        self.parameters = [self.gains] if learned else []
        self.knots = self.gains.new_tensor(KNOTS)
        self.quantiles = ndtri((torch.arange(QUANTILES, device=device) + 0.5) / QUANTILES)

    def __call__(self, latents: Tensor) -> Tensor:  # (fits, ..., columns)
        """Return the weights. The last column is the intercept's, whose prior stays Gaussian."""
        if not self.parameters:
            return latents
        size = self._warp(self.quantiles.expand(len(latents), -1)).square().mean(dim=1).sqrt()
        weights = (self._warp(latents.flatten(1)) / size[:, None]).view_as(latents)
        return torch.cat([weights[..., :-1], latents[..., -1:]], dim=-1)

    def _warp(self, latents: Tensor) -> Tensor:  # (fits, count)
        gates = (4 * (latents.abs()[..., None] - self.knots)).sigmoid()
        return latents * (gates @ softplus(self.gains))[..., 0].exp()


class ScoreNetwork:
    """R(ξ, step): one tanh layer with an embedding for each step. It starts at zero."""

    def __init__(self, fits: int, guides: int, columns: int, steps: int, draws: Draws) -> None:
        self.first = draws.normal(columns, SCORE_UNITS).repeat(fits, guides, 1, 1)
        self.embedding = self.first.new_zeros(steps, fits, guides, 1, SCORE_UNITS)
        self.second = self.first.new_zeros(fits, guides, SCORE_UNITS, columns)
        self.parameters = [self.first, self.embedding, self.second]

    def __call__(self, state: Tensor, step: int) -> Tensor:
        scale = 1 / math.sqrt(state.shape[-1])  # lets one learning rate suit any width
        inputs = state.flatten(2, 3) @ (self.first * scale / 2) + self.embedding[step]
        return (inputs.tanh() @ (self.second * scale)).view_as(state)


class Sampler:
    def __init__(self, mean: Tensor, deviation: Tensor, steps: int, draws: Draws) -> None:
        """Start the guides at these moments of ω, each (fits, guides, outputs, columns)."""
        fits, guides, _, columns = mean.shape
        self.draws, self.start, self.unit = draws, mean[:, :, None], deviation[:, :, None]
        # In units of the starting deviation, one learning rate suits every coordinate.
        self.shift, self.log_stretch = torch.zeros_like(self.start), torch.zeros_like(self.start)
        self.guide_logits = mean.new_zeros(fits, guides)
        self.guide_parameters = [self.shift, self.log_stretch]
        self.score = ScoreNetwork(fits, guides, columns, steps - 1, draws)
        # The steps shrink from 1, which forgets the start, to the scale of the tightest weight.
        last = min(LARGEST_LAST_STEP, float(deviation.min()) ** 2)
        self.step_sizes = [last ** (step / max(steps - 1, 1)) for step in range(steps)]

    @property
    def shares(self) -> Tensor:  # (fits, guides)
        return self.guide_logits.softmax(dim=1)

    def sample(self, paths: int) -> tuple[Tensor, Tensor]:
        """Return where each guide's paths end, and their terms of the KL: (fits, guides, paths)."""
        mean = self.start + self.unit * self.shift
        deviation = self.unit * self.log_stretch.exp()
        state, effort = self._run(deviation.square(), paths)
        latents = mean + deviation * state

        log_guides = self.guide_logits.log_softmax(dim=1) - deviation.log().sum(dim=(2, 3, 4))
        if log_guides.shape[1] == 1:
            log_guide = log_guides[..., None] - state.square().sum(dim=(3, 4)) / 2
        else:
            gaps = (latents[:, None] - mean[:, :, None]) / deviation[:, :, None]
            terms = log_guides[..., None, None] - gaps.square().sum(dim=(4, 5)) / 2
            log_guide = terms.logsumexp(dim=1)
        return latents, log_guide + latents.square().sum(dim=(3, 4)) / 2 + effort

    def _run(self, variance: Tensor, paths: int) -> tuple[Tensor, Tensor]:
        """Run the SDE in ξ, which is ω standardised by the guide's own marginal at each step."""
        shape = (paths, *variance.shape[3:])
        state = self.draws.antithetic(*shape).expand(*variance.shape[:2], *shape).contiguous()
        effort = state.new_zeros(state.shape[:3])
        for step, size in enumerate(self.step_sizes[1:]):
            kept = math.prod(1 - later for later in self.step_sizes[step + 2 :])
            # The odds of old state to fresh noise that hold ξ at unit variance when R is zero.
            odds = (1 - size) / size * (1 - kept + kept * variance)
            control = self.score(state, step)
            push = self.draws.antithetic(*shape) + control
            state = (odds.sqrt() * state + push) * (1 + odds).rsqrt()
            effort = effort + control.square().sum(dim=(3, 4)) / 2
        return state, effort

    def average(self, terms: Tensor) -> Tensor:  # (fits, guides, paths) -> (fits,)
        return (self.shares * terms.mean(dim=2)).sum(dim=1)

    def draw(self, count: int) -> Tensor:  # (fits, count, outputs, columns)
        """Return equally weighted latents, each guide giving its share of them."""
        latents, _ = self.sample(count)
        places = torch.arange(count, device=latents.device)
        # A path and its mirror image lie half the count apart, and go to the same guide.
        pairs = (count + 1) // 2
        levels = (places % pairs + 0.5) / pairs
        guides = (self.shares.cumsum(dim=1)[:, :-1, None] < levels).sum(dim=1)
        return latents[torch.arange(len(latents), device=places.device)[:, None], guides, places]

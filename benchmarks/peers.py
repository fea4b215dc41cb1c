"""scikit-learn, `vbll` and `laplace-torch`, each tuned on held-out fitting rows and then refitted.

They get centred features on one scale, which suits them far better than raw ones.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import vbll
from laplace import Laplace
from scipy.optimize import minimize_scalar
from sklearn.linear_model import BayesianRidge, LogisticRegression
from sklearn.model_selection import StratifiedKFold
from torch import Tensor, nn
from torch.distributions import AffineTransform, Distribution, Normal, TransformedDistribution
from torch.nn.functional import cross_entropy, mse_loss, nll_loss
from torch.utils.data import DataLoader, TensorDataset
from vbll.utils.distributions import Normal as VbllNormal

from benchmarks.heads_cases import balanced_order
from uqtool.heads.base import FitData
from uqtool.heads.predictions import ClassPrediction

PROBE_CS = np.logspace(-4, 1.5, 12)
# Prior scale and learning rate.
VBLL_SETTINGS = ((3, 0.001), (10, 0.003), (30, 0.01), (100, 0.03), (300, 0.003), (1000, 0.01))
LAPLACE_PRECISIONS = torch.logspace(-4, 6, 21).tolist()
MANY_CLASSES = 100
UNITS = 50
NETWORK_RATE = 0.01
MAX_STEPS = 2000
PATIENT_EPOCHS = 10
VALIDATE_EVERY = 5  # steps, at the least

Candidate = tuple[Callable[[int], nn.Module], float]  # builds a model for so many rows; its rate

# Argument checks would only slow the peers down.
Distribution.set_default_validate_args(False)


@dataclass(frozen=True)
class Numbers:
    mean: Tensor
    nll: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Peer:
    predict: Callable[[Tensor], ClassPrediction | Numbers]
    details: dict[str, Any]


class Scaled:
    """The fitting rows on a common scale, and a fifth of them set aside for validation."""

    def __init__(self, data: FitData) -> None:
        torch.manual_seed(data.seed)
        variance, self.centre = torch.var_mean(data.features, dim=0)
        self.scale = (variance if data.tabular else variance.mean()).sqrt()
        self.x, self.y = self(data.features), data.targets
        if not data.classes:
            self.y_scale, self.y_centre = torch.std_mean(data.targets)
            self.y = ((data.targets - self.y_centre) / self.y_scale).float()
        labels = data.targets if data.classes else torch.zeros(len(self.x), dtype=torch.long)
        order = balanced_order(labels, data.seed)
        train, validation = order.tensor_split([len(order) * 4 // 5])
        self.train = self.x[train], self.y[train]
        self.validation = self.x[validation], self.y[validation]

    def __call__(self, features: Tensor) -> Tensor:
        return ((features - self.centre) / self.scale).float()

    def in_units(self, scaled: Distribution) -> Numbers:
        shift = AffineTransform(self.y_centre, self.y_scale)
        return Numbers(
            shift(scaled.loc), lambda y: -TransformedDistribution(scaled, shift).log_prob(y)
        )


def probe_with_temperature(data: FitData) -> Peer:
    """Choose C and the temperature together, on five warm-started folds."""
    rows = Scaled(data)
    x, y = rows.x.numpy(), rows.y.numpy()
    logits = np.zeros((len(PROBE_CS), len(y), data.classes))
    folds = StratifiedKFold(min(5, np.bincount(y).min()), shuffle=True, random_state=data.seed)
    for train, held_out in folds.split(x, y):
        model = LogisticRegression(warm_start=True, max_iter=1000)
        for index, c in enumerate(PROBE_CS):
            model.set_params(C=c).fit(x[train], y[train])
            logits[index, held_out] = x[held_out] @ _weights(model)[0].T + _weights(model)[1]

    def nll(log_scale: float, each: np.ndarray) -> float:
        return float(cross_entropy(torch.from_numpy(each) * math.exp(log_scale), rows.y))

    fits = [minimize_scalar(nll, bounds=(-3, 9), args=(each,)) for each in logits]
    best = int(np.argmin([fit.fun for fit in fits]))
    layer, scale = _probe(rows.x, rows.y, PROBE_CS[best]), math.exp(fits[best].x)
    return Peer(
        lambda features: ClassPrediction.from_logits(scale * layer(rows(features))),
        {"C": PROBE_CS[best], "temperature": 1 / scale},
    )


def bayesian_ridge(data: FitData) -> Peer:
    rows = Scaled(data)
    model = BayesianRidge().fit(rows.x.double().numpy(), rows.y[:, 0].double().numpy())

    def predict(features: Tensor) -> Numbers:
        mean, std = model.predict(rows(features).double().numpy(), return_std=True)
        return rows.in_units(Normal(torch.tensor(mean)[:, None], torch.tensor(std)[:, None]))

    return Peer(predict, {})


class QuickDiscClassification(vbll.DiscClassification):
    """The same logits from two products. The package forms a rows × classes × width tensor."""

    def logit_predictive(self, x: Tensor) -> Distribution:
        variance = x.square() @ (2 * self.W_logdiag).exp().T + (2 * self.noise_logdiag).exp()
        return VbllNormal(x @ self.W_mean.T, variance.sqrt())


def vbll_classifier(data: FitData) -> Peer:
    """The diagonal discriminative layer, with its prior scale, rate and epochs validated."""

    def build(prior_scale: float, count: int) -> nn.Module:
        shape = data.features.shape[1], data.classes
        # This shortens the search, in the peer's favour. The refit is always the package's own.
        quick = data.classes > MANY_CLASSES and count < len(data.targets)
        layer = QuickDiscClassification if quick else vbll.DiscClassification
        return layer(*shape, 1 / count, "diagonal", prior_scale=prior_scale)

    def log_probs(model: nn.Module, x: Tensor, samples: int) -> Tensor:
        probs = torch.cat([model.predictive(part, samples) for part in x.split(128)])
        return probs.double().clamp_min(1e-30).log()

    rows = Scaled(data)
    trainer = Trainer(
        loss=lambda model, x, y: model(x).train_loss_fn(y),
        validate=lambda model, x, y: nll_loss(log_probs(model, x, 50), y),
        batch=128,
        patience=150,
    )
    candidates = {
        f"prior_scale={scale}, rate={rate}": (partial(build, scale), rate)
        for scale, rate in VBLL_SETTINGS
    }
    model, details = trainer.tune(candidates, rows)
    # The package's default of 20 samples would add noise to its NLL.
    return Peer(
        lambda features: ClassPrediction(log_probs=log_probs(model, rows(features), 500)), details
    )


def vbll_regressor(data: FitData) -> Peer:
    """Two ELU layers under the dense regression layer, with its epochs and noise validated."""

    def build(count: int) -> nn.Module:
        last = vbll.Regression(UNITS, 1, 1 / count)
        # Its random start for the noise spans orders of magnitude and stalls some seeds.
        nn.init.constant_(last.noise_logdiag, -1)
        return nn.Sequential(*_hidden_layers(data), last)

    rows = Scaled(data)
    trainer = Trainer(
        loss=lambda model, x, y: model(x).train_loss_fn(y),
        validate=lambda model, x, y: mse_loss(model(x).predictive.mean, y),
        batch=256,
        patience=500,
    )
    model, details = trainer.tune({"network": (build, NETWORK_RATE)}, rows)
    # The trained noise follows the fitting residuals, which are too small.
    nn.init.constant_(model[-1].noise_logdiag, math.log(details["validation_loss"]) / 2)
    return Peer(lambda features: rows.in_units(model(rows(features)).predictive), details)


def laplace_classifier(data: FitData) -> Peer:
    """Kronecker Laplace on a probe. C, then the prior (evidence or a grid), are validated."""
    rows = Scaled(data)
    x, y = rows.validation
    probes = {c: _probe(*rows.train, c) for c in PROBE_CS}
    c = min(probes, key=lambda c: float(cross_entropy(probes[c](x).detach(), y)))
    trial = _laplace(probes[c], "classification", "kron", *rows.train)

    def nll(precision: float | None) -> float:
        _set_prior(trial, precision)
        return float(nll_loss(_probit(trial, x), y))

    precision = min([None, *LAPLACE_PRECISIONS], key=nll)
    model = _probe(rows.x, rows.y, c)
    final = _laplace(model, "classification", "kron", rows.x, rows.y)
    _set_prior(final, precision)
    torch.testing.assert_close(
        _probit(final, x[:1]).exp(), final(x[:1], link_approx="probit"), atol=1e-4, rtol=0
    )
    return Peer(
        lambda features: ClassPrediction.from_logits(_probit(final, rows(features))),
        {"C": c, "prior_precision": precision or "evidence"},
    )


def laplace_regressor(data: FitData) -> Peer:
    """Last-layer Laplace on an early-stopped network, with validated noise."""
    rows = Scaled(data)

    def loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        return mse_loss(model(x), y)

    def build(count: int) -> nn.Module:
        return nn.Sequential(*_hidden_layers(data), nn.Linear(UNITS, 1))

    trainer = Trainer(loss=loss, validate=loss, batch=256, patience=500)
    model, details = trainer.tune({"network": (build, NETWORK_RATE)}, rows)
    laplace = _laplace(model, "regression", "full", rows.x, rows.y)
    # The evidence would take the noise from the fitting residuals, which are too small.
    laplace.sigma_noise = math.sqrt(details["validation_loss"])
    _set_prior(laplace, None)

    def predict(features: Tensor) -> Numbers:
        with torch.enable_grad():
            mean, variance = laplace(rows(features))
        return rows.in_units(Normal(mean, (variance[:, 0] + laplace.sigma_noise**2).sqrt()))

    return Peer(predict, details)


@dataclass(frozen=True, kw_only=True)
class Trainer:
    """Adam with clipping. A search stops after `patience` steps and ten epochs with no gain."""

    loss: Callable[[nn.Module, Tensor, Tensor], Tensor]
    validate: Callable[[nn.Module, Tensor, Tensor], Tensor]
    batch: int
    patience: int

    def tune(
        self, candidates: dict[str, Candidate], rows: Scaled
    ) -> tuple[nn.Module, dict[str, Any]]:
        trials = {name: self._search(candidate, rows) for name, candidate in candidates.items()}
        chosen = min(trials, key=trials.__getitem__)
        (build, rate), (loss, epochs) = candidates[chosen], trials[chosen]
        started = time.process_time()
        model = build(len(rows.x))
        optimiser = torch.optim.Adam(model.parameters(), rate, fused=True)
        # Annealing spares the refit, which nothing validates, from ending on a noisy step.
        total = math.ceil(1.125 * epochs)  # as far as `epochs` would go at the full rate
        for epoch in range(total):
            optimiser.param_groups[0]["lr"] = rate * min(1, 4 * (1 - epoch / total))
            self._epoch(model, optimiser, rows.x, rows.y)
        return model, {
            "chosen": chosen,
            "epochs": epochs,
            "validation_loss": loss,
            "refit_seconds": time.process_time() - started,
        }

    def _search(self, candidate: Candidate, rows: Scaled) -> tuple[float, int]:
        """Return the best validation loss, and the epoch that reached it."""
        build, rate = candidate
        model = build(len(rows.train[0]))
        optimiser = torch.optim.Adam(model.parameters(), rate, fused=True)
        steps = math.ceil(len(rows.train[0]) / self.batch)
        best = (math.inf, 1)
        for epoch in range(1, MAX_STEPS // steps + 1):
            self._epoch(model, optimiser, *rows.train)
            if epoch % math.ceil(VALIDATE_EVERY / steps) == 0:
                with torch.no_grad():
                    best = min(best, (float(self.validate(model, *rows.validation)), epoch))
            if epoch - best[1] >= max(PATIENT_EPOCHS, self.patience / steps):
                break
        return best

    def _epoch(
        self, model: nn.Module, optimiser: torch.optim.Optimizer, x: Tensor, y: Tensor
    ) -> None:
        for batch in torch.randperm(len(x)).tensor_split(math.ceil(len(x) / self.batch)):
            optimiser.zero_grad()
            self.loss(model, x[batch], y[batch]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()


def _hidden_layers(data: FitData) -> list[nn.Module]:
    return [nn.Linear(data.features.shape[1], UNITS), nn.ELU(), nn.Linear(UNITS, UNITS), nn.ELU()]


def _probe(x: Tensor, y: Tensor, c: float) -> nn.Linear:
    model = LogisticRegression(C=c, max_iter=1000).fit(x.numpy(), y.numpy())
    weight, bias = map(torch.tensor, _weights(model))
    layer = nn.Linear(*weight.shape[::-1])
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer


def _weights(model: LogisticRegression) -> tuple[np.ndarray, np.ndarray]:
    """For two classes, scikit-learn keeps only the difference of their logits."""
    if len(model.coef_) > 1:
        return model.coef_, model.intercept_
    halves = np.array([-0.5, 0.5])
    return halves[:, None] * model.coef_, halves * model.intercept_


def _laplace(model: nn.Module, likelihood: str, structure: str, x: Tensor, y: Tensor) -> Any:
    # The package finds no last layer in a model of one module.
    laplace = Laplace(nn.Sequential(nn.Identity(), model), likelihood, "last_layer", structure)
    laplace.fit(DataLoader(TensorDataset(x, y), batch_size=512))
    return laplace


def _set_prior(laplace: Any, precision: float | None) -> None:
    if precision is None:
        laplace.optimize_prior_precision(pred_type="glm", prior_structure="scalar")
    else:
        laplace.prior_precision = precision


@torch.no_grad()
def _probit(laplace: Any, x: Tensor) -> Tensor:
    """The package's probit predictive from its own factors, without its slow Jacobians."""
    posterior = laplace.posterior_precision
    (outputs, inputs), (bias_basis,) = posterior.eigenvectors
    (output_values, input_values), (bias_values,) = posterior.eigenvalues
    weight_precision = input_values[:, None] * output_values + posterior.deltas[0]
    variance = (x @ inputs).square() @ (1 / weight_precision) @ outputs.square().T
    variance += bias_basis.square() @ (1 / (bias_values + posterior.deltas[1]))
    return (laplace.model(x) / (1 + math.pi / 8 * variance).sqrt()).log_softmax(dim=1)


PEERS: dict[str, dict[str, Callable[[FitData], Peer]]] = {
    "classification": {
        "probe + temperature": probe_with_temperature,
        "vbll package": vbll_classifier,
        "laplace-torch": laplace_classifier,
    },
    "regression": {
        "BayesianRidge": bayesian_ridge,
        "vbll package": vbll_regressor,
        "laplace-torch": laplace_regressor,
    },
}

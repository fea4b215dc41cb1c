import numpy as np
import torch
from scipy.stats import multivariate_normal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from tests.heads.problems import blobs
from uqtool.heads.vbll.generative import ClassStatistics


def posterior(data, shrinkage):
    statistics = ClassStatistics(data.features, data.targets, data.classes)
    return statistics, statistics.posterior(shrinkage)


def test_class_probabilities_match_monte_carlo_over_the_posterior_of_the_means():
    data, new = blobs(13, width=3, classes=3), blobs(6, width=3, classes=3, seed=1).features
    statistics, gaussians = posterior(data, 0.3)
    x, y, kappa = data.features.double().numpy(), data.targets.numpy(), float(statistics.kappa)
    residuals = x - np.stack([x[y == k].mean(axis=0) for k in y])
    within = residuals.T @ residuals / (13 - 3)
    covariance = 0.7 * within + 0.3 * np.trace(within) / 3 * np.eye(3)

    densities = []
    for k in range(3):
        count = (y == k).sum() + kappa
        means = multivariate_normal(x[y == k].sum(axis=0) / count, covariance / count)
        offsets = new.numpy()[:, None] - means.rvs(100_000, random_state=k)
        densities.append(multivariate_normal(cov=covariance).pdf(offsets).mean(axis=1))
    expected = np.stack(densities, axis=1) / np.sum(densities, axis=0)[:, None]

    probs = gaussians.log_density(gaussians(new)).softmax(dim=1)
    np.testing.assert_allclose(probs, expected, atol=0.005)


def test_with_no_shrinkage_and_no_prior_it_is_linear_discriminant_analysis():
    data, new = blobs(200), blobs(300, seed=1).features
    statistics, _ = posterior(data, 0)
    statistics.kappa = torch.tensor(0.0)

    labels = statistics.posterior(0)(new).argmin(dim=1)

    lda = LinearDiscriminantAnalysis().fit(data.features.numpy(), data.targets.numpy())
    np.testing.assert_array_equal(labels, lda.predict(new.numpy()))

import pytest
import torch
from pytorch_ood import detector as peer
from sklearn.covariance import ShrunkCovariance
from sklearn.neighbors import NearestNeighbors
from torch.nn.functional import normalize
from torch.testing import assert_close

from uqtool.decisions import distances as ood_geometry
from uqtool.decisions.distances import MahalanobisModel, centroids
from uqtool.decisions.ood import Detector, fit_detector, head_scores
from uqtool.heads.base import FitData
from uqtool.heads.baselines import point_estimate
from uqtool.heads.predictions import ClassPrediction
from uqtool.heads.vbll.discriminative import fit_discriminative


def clusters(rows, seed, classes=4):
    centres = 2 * torch.randn(classes, 12, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(rows) % classes
    return centres[labels] + torch.randn(
        rows, 12, generator=torch.Generator().manual_seed(seed)
    ), labels


def fit_geometry(features, labels):
    return MahalanobisModel.fit(
        features, labels, *[torch.arange(len(labels))] * 2, unit_length=True
    )


def test_logit_scores_agree_with_pytorch_ood():
    logits = 3 * clusters(50, 1)[0].double()

    scores = head_scores(ClassPrediction.from_logits(logits), logits)

    assert_close(scores["energy"], peer.EnergyBased.score(logits))
    assert_close(scores["entropy"], peer.Entropy.score(logits), atol=1e-4, rtol=0)  # it clips
    assert_close(-(-scores["max-probability"]).exp(), peer.MaxSoftmax.score(logits))


@pytest.mark.parametrize("rows", [8, 200])  # fewer and more than the features
def test_distances_agree_with_scikit_learn(monkeypatch, rows):
    monkeypatch.setattr("uqtool.heads.core.chunks.CHUNK_ROWS", 64)
    (features, labels), queries = clusters(rows, 1), clusters(30, 2, classes=7)[0]
    x, q = normalize(features).double(), normalize(queries).double()
    means = torch.stack([x[labels == k].mean(dim=0) for k in range(4)])
    within = ShrunkCovariance(shrinkage=0.1, assume_centered=True).fit(x - means[labels])
    squares = torch.stack([torch.tensor(within.mahalanobis(q - mean)) for mean in means]).amin(
        dim=0
    )
    total = torch.tensor(within.covariance_) + 0.9 * means.T.cov(correction=0)
    background = ((q - x.mean(dim=0)) @ total.inverse() * (q - x.mean(dim=0))).sum(dim=1)

    geometry = fit_geometry(features, labels)
    nearest, relative = geometry.distances(queries)

    assert_close(nearest, squares.sqrt(), rtol=1e-4, atol=1e-4)
    assert_close(relative, squares - background, rtol=1e-3, atol=1e-3)
    points = geometry.centroids.double() + x.mean(dim=0)
    closest = NearestNeighbors(n_neighbors=1).fit(points).kneighbors(q)[0][:, 0]
    assert_close(geometry.neighbour_distance(queries), torch.tensor(closest), rtol=0, atol=1e-3)


@pytest.mark.parametrize("sizes", [[5], [9, 10, 11], [203, 3, 1, 2], [40, 4]])
def test_each_centroid_is_the_mean_of_five_to_nine_rows_of_its_own(sizes):
    classes = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    # With a feature for each row, a mean shows which rows it is of.
    rows = torch.eye(len(classes)) * torch.rand(len(classes), generator=torch.manual_seed(0)).add(1)

    members = centroids(rows, classes) > 0

    assert set(members.sum(dim=1).tolist()) <= {5, 6, 7, 8, 9} and members.sum(dim=0).max() == 1
    assert members.sum() == sum(sizes) - 4 * (sizes == [40, 4])
    assert_close(centroids(rows, classes), members.float() @ rows / members.sum(1, keepdim=True))


def test_centroids_follow_the_clusters_within_a_class():
    centres = 10 * torch.eye(4)[:, :3] * torch.tensor([4.0, 2, 1])
    rows = centres.repeat(5, 1) + 0.1 * torch.randn(20, 3, generator=torch.manual_seed(0))

    found = centroids(rows, torch.zeros(20, dtype=torch.int64))

    assert torch.cdist(centres, found).amin(dim=1).median() < 0.3


def test_related_rows_count_as_one_in_a_centroid():
    patients = torch.randn(7, 12, generator=torch.manual_seed(0))
    groups = torch.arange(70) % 7

    geometry = MahalanobisModel.fit(
        patients[groups], 0 * groups, torch.arange(70), groups, unit_length=False
    )

    assert len(geometry.centroids) == 1


def test_without_shrinkage_mahalanobis_is_pytorch_oods(monkeypatch):
    monkeypatch.setattr(ood_geometry, "SHRINKAGE", 0)
    (features, labels), queries = clusters(400, 1), clusters(40, 2, classes=7)[0]
    theirs = peer.Mahalanobis(None).fit_features(normalize(features), labels)

    ratio = (
        theirs.predict_features(normalize(queries))
        / fit_geometry(features, labels).distances(queries)[0] ** 2
    )

    assert ratio.std() / ratio.mean() < 1e-3  # theirs has a constant factor


@pytest.mark.parametrize("tabular", [False, True])
def test_the_threshold_flags_outliers_and_few_known_rows_after_a_reload(tabular):
    features, labels = clusters(900, 1)
    data = FitData(
        task="classification", features=features, targets=labels, classes=4, tabular=tabular
    )
    fit, point = fit_discriminative(data), point_estimate(data)
    fitted = fit_detector(data, fit, point)[0]
    detector = Detector.from_tensors(fitted.state_dict())

    def flagged(rows):
        score = detector(head_scores(fit.head(rows), point.layer(rows)), rows, {})["combined"]
        return float((score > detector.threshold("combined")).double().mean())

    assert 0.02 <= flagged(clusters(2000, 2)[0]) <= 0.075
    assert flagged(3 * torch.randn(500, 12, generator=torch.Generator().manual_seed(3))) > 0.85
    assert "early-mahalanobis" not in detector.available


def test_an_embedding_of_a_known_direction_and_a_strange_length_is_flagged():
    features, labels = clusters(300, 1)
    data = FitData(task="classification", features=features, targets=labels, classes=4)
    fit = fit_discriminative(data)
    detector, tiny = fit_detector(data, fit, None)[0], features / 50

    scores = detector(head_scores(fit.head(tiny)), tiny, {})

    assert (scores["combined"] > detector.threshold("combined")).all()


def test_classes_with_no_spread_still_have_distances():
    features, labels = clusters(40, 1)
    copies = features[labels] + 1e-5 * features

    nearest = fit_geometry(copies, labels).distances(features[:8])[0]

    assert nearest[:4].max() < 1e-2 * nearest[4:].min()


def test_the_centroids_of_narrow_rows_do_not_grow_with_their_number():
    def count(rows):
        x = torch.randn(rows, 2, generator=torch.Generator().manual_seed(0))
        every = torch.arange(rows)
        return len(MahalanobisModel.fit(x, every % 2, every, every, unit_length=False).centroids)

    assert count(100_000) <= count(640) <= 128

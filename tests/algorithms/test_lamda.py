"""LAMDA's formulas, against hand values and their plain forms, and its modes."""

from decimal import Decimal, localcontext
from math import prod
from typing import get_args

import numpy as np
import pytest

import napari_mrclust as mr
from napari_mrclust.algorithms import adequacy as formulas
from napari_mrclust.algorithms.adequacy import Marginal, Norm, Operator
from napari_mrclust.algorithms.adequacy_rule import (
    LEARNED,
    AdequacyRule,
    compute_nic_terms,
)

every_marginal = pytest.mark.parametrize("marginal", get_args(Marginal))
every_norm = pytest.mark.parametrize("norm", get_args(Norm))


def compute_reference_adequacy(marginal, norm, alpha, x, rho, sigma):
    """The textbook forms, with descriptors along the last axis."""
    a, d = np.maximum(rho, 1 - rho), abs(x - rho)
    mu = {
        "binomial": rho**x * (1 - rho) ** (1 - x),
        "binomial-center": (rho / x) ** x * ((1 - rho) / (1 - x)) ** (1 - x),
        "binomial-distance": a ** (1 - d) * (1 - a) ** d,
        "gaussian": np.exp(-(d**2) / (2 * sigma**2)),
    }[marginal]
    odds = (mu / (1 - mu)).sum(-1)
    t, s = {
        "min-max": (mu.min(-1), mu.max(-1)),
        "product": (mu.prod(-1), 1 - (1 - mu).prod(-1)),
        "lukasiewicz": (mu.sum(-1) - mu.shape[-1] + 1, mu.sum(-1)),
        "yager": (1 - np.linalg.norm(1 - mu, axis=-1), np.linalg.norm(mu, axis=-1)),
        "hamacher": (1 / (1 + ((1 - mu) / mu).sum(-1)), odds / (1 + odds)),
    }[norm]
    return alpha * t.clip(0, 1) + (1 - alpha) * s.clip(0, 1)


def make_rule(rho, marginal, norm, alpha, sigma=0.3):
    return AdequacyRule(
        centers=rho,
        rho=rho,
        sigma=np.full(rho.shape, sigma),
        low=np.zeros(rho.shape[1]),
        span=np.ones(rho.shape[1]),
        role=[LEARNED] * len(rho),
        marginal=marginal,
        norm=norm,
        exigency=alpha,
        yager_lambda=0.5,
        reach=0,
    )


@pytest.mark.parametrize(
    ("marginal", "expected"),
    [
        ("binomial", (0.590885, 0.5, 0.696440)),
        ("binomial-center", (0.974596, 0.980066, 0.963975)),
        ("binomial-distance", (0.643132, 0.5, 0.696440)),
        ("gaussian", (0.606531,) * 3),
    ],
)
def test_marginal_hand_values(marginal, expected):
    op = Operator.from_names(marginal, "min-max", 1)
    table = formulas.compute_terms(op, np.array([0.3, 0.5, 0.8]), 0.1)
    actual = formulas.compute_log_marginal(op, np.array([0.2, 0.6, 0.9]), table)
    assert np.exp(actual) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("norm", "t", "s"),
    [
        ("product", 0.378, 0.988),
        ("lukasiewicz", 0.2, 1),
        ("yager", 0.490098, 1),
        ("hamacher", 0.453237, 0.927711),
    ],
)
def test_norm_hand_values(norm, t, s):
    for alpha in (0, 0.25, 1):
        op = Operator.from_names("gaussian", norm, alpha)
        sums = np.sum(formulas.compute_generators(op, np.log([0.6, 0.7, 0.9])), axis=1)
        expected = alpha * t + (1 - alpha) * s
        assert formulas.compute_adequacy(op, *sums) == pytest.approx(expected, abs=1e-6)


@every_marginal
@every_norm
@pytest.mark.parametrize("alpha", [0, 0.6, 1])
def test_rule_matches_reference_formulas(marginal, norm, alpha):
    rng = np.random.default_rng(0)
    x = rng.uniform(0.01, 0.99, (3, 700)).astype(np.float32)
    rho = rng.uniform(0.1, 0.9, (5, 3))
    rule = make_rule(rho, marginal, norm, alpha)
    expected = compute_reference_adequacy(
        marginal, norm, alpha, x.T.astype(float), rho[:, None], 0.3
    )
    index = rule.assign(x)
    assert np.allclose(rule.compute_typicalities(x), expected, atol=1e-5)
    assert np.allclose(expected[index, np.arange(700)], expected.max(0), atol=1e-5)
    assert np.allclose(
        rule.compute_assigned_typicality(x, index), expected.max(0), atol=1e-5
    )


def test_with_the_product_binomial_and_center_agree():
    rng = np.random.default_rng(1)
    x, rho = rng.random((4, 500), np.float32), rng.random((6, 4))
    a, b = (make_rule(rho, m, "product", 1) for m in ("binomial", "binomial-center"))
    assert np.array_equal(a.assign(x), b.assign(x))


@pytest.mark.parametrize("alpha", [0, 0.5, 1])
def test_the_product_of_many_descriptors_keeps_its_order(alpha):
    mu = np.random.default_rng(0).uniform(0.3, 0.7, (8, 1500))
    with localcontext(prec=700):
        weight = Decimal(alpha)
        exact = [
            weight * prod(map(Decimal, row))
            + (1 - weight) * (1 - prod(map(Decimal, 1 - row)))
            for row in mu
        ]
    op = Operator.from_names("binomial", "product", alpha)
    t, s = np.sum(formulas.compute_generators(op, np.log(mu)), axis=2)
    assert not mu.prod(axis=1).any()
    assert list(np.argsort(-formulas.compute_cost(op, t, s, t))) == list(
        np.argsort(exact)
    )


@pytest.mark.parametrize(
    ("marginal", "norm", "alpha"),
    [
        ("binomial", "min-max", 0.8),
        ("binomial", "product", 0.7),
        ("binomial-center", "hamacher", 1),
        ("gaussian", "min-max", 1),
    ],
)
def test_learning_matches_reference_loop(marginal, norm, alpha):
    x = np.random.default_rng(3).uniform(0.01, 0.99, (300, 3))
    rho, members = [], []
    for row in x:
        prototypes = np.array([*rho, [0.5] * 3])
        k = compute_reference_adequacy(
            marginal, norm, alpha, row, prototypes, 0.25
        ).argmax()
        if k == len(rho):
            rho.append((row + 0.5) / 2)
            members.append(2)
        else:
            members[k] += 1
            rho[k] = rho[k] + (row - rho[k]) / members[k]
    op = Operator.from_names(marginal, norm, alpha)
    actual = formulas.learn_prototypes(
        op, x.T, compute_nic_terms(op, 3, 0), 0.25, 1, 255
    )
    assert len(rho) > 2
    assert np.allclose(actual, rho)


@pytest.fixture(scope="module")
def bands():
    """Three bands of tissue, with strokes numbered 7 and 300 on the first two."""
    truth = np.repeat([0, 1, 2], 20)[:, None].repeat(60, axis=1)
    noise = np.random.default_rng(0).normal(0, 8, (2, 60, 60))
    channels = np.array([[400, 200, 900], [300, 500, 700]])[:, truth] + noise
    strokes = np.zeros((60, 60), np.uint16)
    strokes[5], strokes[25] = 7, 300
    return list(channels), strokes


def get_band_labels(bands, **parameters):
    method = mr.LAMDA(**parameters)
    result = mr.cluster(bands[0], method, mask="none", strokes=bands[1])
    rows = np.asarray(result.labels).reshape(3, -1)
    return [np.unique(row).tolist() for row in rows], result


def test_strokes_make_it_supervised_and_keep_their_numbers(bands):
    actual, result = get_band_labels(bands)
    assert actual[:2] == [[7], [300]]
    assert list(result.classes["label"]) == [7, 300]
    assert np.allclose(result.centers, [[400, 300], [200, 500]], atol=4)
    typicality = np.asarray(result.typicality)[0]
    assert typicality[40:].max() < 1e-6 < 0.5 < np.median(typicality[:40])


def test_rejected_voxels_form_a_visible_last_class(bands, tmp_path):
    actual, result = get_band_labels(bands, reject=True)
    assert actual == [[7], [300], [301]]
    assert list(result.classes["name"]) == ["Class 7", "Class 300", "Non-informative"]
    assert np.allclose(result.centers[2], [900, 700], atol=2)
    result.save(tmp_path / "out")
    again = mr.apply(mr.load_model(tmp_path / "out"), bands[0])
    assert np.array_equal(again.labels, result.labels)


def test_tissue_unlike_any_stroke_forms_a_new_class(bands):
    actual, _ = get_band_labels(bands, mode="supervised-then-unsupervised")
    assert actual == [[7], [300], [1]]


def test_unsupervised_mode_uses_only_stroke_labels(bands):
    assert get_band_labels(bands, mode="unsupervised")[0] == [[7], [300], [1]]


def test_single_painted_voxel_defines_class(bands):
    strokes = bands[1].copy()
    strokes[25] = 0
    strokes[25, 3] = 300
    assert get_band_labels((bands[0], strokes))[0][:2] == [[7], [300]]


def test_missing_strokes_are_refused(bands):
    with pytest.raises(mr.InputError, match="needs painted labels"):
        mr.cluster(bands[0], mr.LAMDA(mode="supervised"))
    with pytest.raises(mr.InputError, match="Only one class is painted"):
        get_band_labels((bands[0], bands[1] == 7))


@every_marginal
@every_norm
def test_every_choice_gives_finite_maps(bands, marginal, norm):
    channels = [bands[0][0].copy(), bands[0][1]]
    channels[0][50, :2] = 0, 1e30
    _, result = get_band_labels(
        (channels, bands[1]),
        mode="supervised-then-unsupervised",
        marginal=marginal,
        norm=norm,
        exigency=0.9,
        reject=True,
    )
    degrees = np.asarray(result.typicalities)
    assert 0 <= degrees.min() < degrees.max() <= 1
    assert np.allclose(np.asarray(result.membership).sum(axis=0), 1, atol=1e-5)

import numpy as np
import pytest
from helpers import compute_mean_dice, make_table_volume
from numpy.testing import assert_allclose

import napari_mrclust as mr
from napari_mrclust.algorithms.odm import cross_poles
from napari_mrclust.algorithms.poles import PoleRule, PoleSystem, run_competition
from napari_mrclust.algorithms.valleys import compute_split_gain, measure_valley_depth


def make_blobs(count, channels, seed):
    """Rows of well separated blobs of unequal widths and sizes, and their truth."""
    rng = np.random.default_rng(seed)
    widths, centers, extent = rng.uniform(0.5, 1.5, count), [], 3.0
    while len(centers) < count:
        center, extent = rng.uniform(0, extent, channels), extent * 1.01
        min_distance = 3.5 * (widths[: len(centers)] + widths[len(centers)])
        if all(
            np.linalg.norm(np.reshape(centers, (-1, channels)) - center, axis=1)
            > min_distance
        ):
            centers.append(center)
    truth = np.repeat(np.arange(count), rng.integers(150, 1500, count))
    return rng.normal(np.array(centers)[truth] + 10, widths[truth, None]), truth + 1


def make_system(weights, forces):
    names = list(range(1, len(forces) + 1))
    return PoleSystem(np.array(weights, float), names, np.array(forces, float), phase=1)


def test_single_step_matches_formula():
    poles, wins = np.array([[0.0, 0.0], [4.0, 0.0]]), np.zeros(2)
    x = np.array([[1], [0]], np.float32)
    rule = PoleRule(centers=poles / 255, spread=[1, 1])
    assert_allclose(
        rule.compute_memberships(x / 255).ravel(), [0.7311, 0.2689], atol=1e-4
    )
    assert run_competition(x, np.array([0]), 0.1, 1 / 2, poles, wins) == pytest.approx(
        1
    )
    assert_allclose(poles, [[0.053445, 0], [4, 0]], atol=1e-6)
    assert wins.tolist() == [1, 0]


@pytest.mark.parametrize("steepness", [0.0, 2.0, 80.0])
def test_competition_matches_reference_loop(steepness):
    rng = np.random.default_rng(0)
    x, draws = rng.random((3, 50), np.float32), rng.integers(50, size=300)
    poles, wins = rng.random((5, 3)), np.zeros(5)
    expected, winners = poles.copy(), []
    for point in x.T[draws]:
        d = np.linalg.norm(point - expected, axis=1)
        g, k = np.exp(-steepness * d) if steepness else d**-2, d.argmin()
        expected[k] += 0.1 * (g[k] / g.sum()) ** 2 * (point - expected[k])
        winners.append(k)
    run_competition(x, draws, 0.1, steepness, poles, wins)
    assert_allclose(poles, expected, atol=1e-7)
    assert_allclose(wins, np.bincount(winners, minlength=5))


def test_a_crisis_drops_the_weakest_first_and_keeps_the_minimum():
    poles = make_system([[0], [0.3], [0.6], [0.9]], [0.04, 1, 0.01, 0.02])
    poles.drop_weak(0.05, min_poles=2)
    assert poles.names == [1, 2]
    assert [event.pole for event in poles.history] == [3, 4]


def test_close_poles_fuse_into_the_stronger():
    poles = make_system(
        [[0, 0], [0.04, 0.04], [0.5, 0.5], [0.56, 0.56]], [0.5, 1, 1, 1]
    )
    poles.fuse_close(0.05, min_poles=2)
    assert poles.names == [2, 3, 4]
    assert poles.history[0].fate == "fused with 2"


def test_synthesis_crosses_the_most_opposed_pair():
    assert cross_poles(np.array([0.0]), np.array([1.0])).tolist() == [0.5]
    weights = [[0, 0.1, 0.2], [0.5, 0.5, 0.5], [1, 0.9, 0.8]]
    poles = make_system(weights, [1, 1, 1])
    mr.ODM(n_syntheses=1).synthesize_poles(poles)
    assert poles.weights[3:].tolist() == [[0, 0.9, 0.2]]
    assert poles.history[0].fate == "born of 1 and 3"
    poles = make_system(weights, [1, 1, 1])
    mr.ODM(max_contradiction=0.98).synthesize_poles(poles)
    assert len(poles) == 3


def test_valley_and_gain_have_their_analytic_values():
    rng = np.random.default_rng(0)
    bell, flat = rng.normal(size=(1, 400_000)), rng.random((1, 400_000))
    halves = bell[:, bell[0] < 0], bell[:, bell[0] >= 0]
    assert measure_valley_depth(*halves) == 0
    assert compute_split_gain(*halves) == pytest.approx(
        -np.log(4 - 8 / np.pi) / 2, abs=0.005
    )
    assert compute_split_gain(
        flat[:, flat[0] < 0.3], flat[:, flat[0] >= 0.3]
    ) == pytest.approx(0, abs=0.005)
    # Four deviations apart, density half way is 2 exp(-2) of that at the peaks.
    # Smoothing and the allowance for chance can only make the dip shallower.
    assert 0.62 < measure_valley_depth(bell, bell + 4) < 1 - 2 * np.exp(-2)


@pytest.mark.parametrize("name", ["odc", "odm"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_defaults_find_the_number_of_blobs(name, channels):
    for count in range(2, 9):
        rows, truth = make_blobs(count, channels, seed=10 * count + channels)
        result = mr.cluster(make_table_volume(rows), name, mask="none", seed=count)
        assert len(result.centers) == count
        assert (
            compute_mean_dice(np.ravel(result.labels), truth, range(1, count + 1))
            > 0.95
        )


def test_grey_levels_are_not_classes_but_exact_values_are():
    rng = np.random.default_rng(0)
    levels = rng.choice([60, 130, 200], (20_000, 1))
    for rows in (np.rint(rng.normal(levels, 3)), levels):
        result = mr.cluster(make_table_volume(rows), "odc", mask="none")
        assert_allclose(result.centers.ravel(), [60, 130, 200], atol=0.5)


def test_long_tail_without_valley_yields_classes():
    rows = np.random.default_rng(0).lognormal(0, 0.6, (20_000, 1))
    volume = make_table_volume(rows)
    assert len(mr.cluster(volume, mr.ODC(max_loss=0.05), mask="none").centers) > 2
    assert len(mr.cluster(volume, mr.ODC(max_loss=1), mask="none").centers) == 2


def test_the_papers_rule_finds_four_blobs_at_five_percent():
    corners = np.repeat([(0.2, 0.2), (0.2, 0.8), (0.8, 0.2), (0.8, 0.8)], 500, axis=0)
    volume = make_table_volume(np.random.default_rng(0).normal(corners, 0.02))
    method = mr.ODC.preset("paper", min_poles=2, min_contradiction=0.05)
    assert len(mr.cluster(volume, method, mask="none").centers) == 4
    assert len(mr.cluster(volume, mr.ODC.preset("paper"), mask="none").centers) >= 12


def test_the_paper_preset_holds_the_printed_settings():
    m = mr.ODC.preset("paper")
    assert (m.n_poles, m.min_poles, m.n_phases, m.phase_length) == (14, 12, 2, 150)
    assert (m.step, m.min_force, m.min_contradiction) == (0.1, 0.05, 0.01)
    assert (m.max_crisis, m.min_valley) == (0.35, 0)


@pytest.mark.parametrize("method", [mr.ODC(n_phases=3), mr.ODM(n_phases=3)])
def test_the_history_accounts_for_every_pole(method, head):
    result = mr.cluster(head.volume, method, mask=head.brain)
    living = set(range(1, method.n_poles + 1))
    for phase in (1, 2, 3):
        events = [e for e in result.model.fit.poles if e.phase == phase]
        born = {e.pole for e in events if e.fate.startswith("born")}
        assert sorted(e.pole for e in events if e.pole not in born) == sorted(living)
        assert bool(born) == (method.kind == "odm" and phase < 3)
        living = born | {e.pole for e in events if e.fate == "survived"}
    assert len(living) == len(result.centers) == 3
    assert compute_mean_dice(result.labels, head.truth * head.brain) > 0.85


def test_excess_poles_leave_no_duplicate_classes():
    volume = make_table_volume(np.repeat([[1], [2], [5]], 50, axis=0))
    with pytest.raises(mr.InputError, match="only 3 distinct values"):
        mr.cluster(volume, mr.ODC.preset("paper"), mask="none")
    assert_allclose(
        mr.cluster(volume, "odm", mask="none").centers.ravel(), [1, 2, 5], 1e-3
    )


def test_the_minimum_cannot_exceed_the_start():
    with pytest.raises(mr.InputError, match="min_poles cannot exceed n_poles"):
        mr.ODC(n_poles=3, min_poles=4)


def test_synthesis_finds_classes_that_the_first_poles_missed():
    corners = np.repeat([(2, 2), (2, 8), (8, 2), (8, 8)], 500, axis=0)
    volume = make_table_volume(np.random.default_rng(0).normal(corners, 0.3))
    for cls, count in ((mr.ODC, 3), (mr.ODM, 4)):
        result = mr.cluster(volume, cls(n_poles=3, n_phases=5), mask="none")
        assert len(result.centers) == count

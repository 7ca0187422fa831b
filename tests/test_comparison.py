import itertools

import numpy as np
import pytest
from scipy.stats import binomtest

from act.evaluation.comparison import UNDECIDED, UNSEEDED, ArmResults, arm_rows, differences
from tests.results import stored


@pytest.fixture
def arm(tmp_path):
    numbers = itertools.count()

    def make(name, by_seed, versus=(), **rest):
        folders = {
            s: [stored(tmp_path / str(next(numbers)), v, **rest)] for s, v in by_seed.items()
        }
        return ArmResults(name, versus, folders)

    return make


def compare(arm, ours, theirs):
    (row,) = differences([arm("a", ours, ("b",)), arm("b", theirs)], seed=0)
    return row


def test_pairing_finds_a_gain_that_overlapping_intervals_hide(arm):
    ours, theirs = [1] * 28 + [0] * 20, [1] * 20 + [0] * 28
    (high,), (low,) = arm_rows(arm("a", {0: ours}), 0), arm_rows(arm("b", {0: theirs}), 0)
    assert high["low"] < low["high"]
    row = compare(arm, {0: ours}, {0: theirs})
    assert (row["value"], row["verdict"]) == (pytest.approx(8 / 48), "better")
    assert row["p_value"] == pytest.approx(binomtest(8, 8).pvalue, abs=0.003)
    assert compare(arm, {0: theirs}, {0: ours})["verdict"] == "worse"


def test_the_episode_is_the_unit(arm):
    """A hundred steps gained within three episodes are three observations."""
    rest = [[0] * 4] * 20
    row = compare(arm, {0: [[1] * 34] * 3 + rest}, {0: [[0] * 34] * 3 + rest})
    assert row["value"] > 0.5 and row["verdict"] == UNDECIDED


def test_arms_that_never_differ_are_not_called_exactly_equal(arm):
    row = compare(arm, {0: [0] * 24}, {0: [0] * 24})
    assert (row["low"], row["high"]) == pytest.approx((-0.138, 0.138), abs=1e-3)


def test_seeds_that_disagree_give_no_verdict(arm):
    row = compare(arm, {0: [1] * 40, 1: [0] * 40}, {0: [0] * 40, 1: [1] * 4 + [0] * 36})
    assert row["seeds"] == {"0": 1, "1": pytest.approx(-0.1)}
    assert row["low"] > 0 and row["verdict"] == UNDECIDED


def test_an_untrained_arm_stands_beside_every_seed(arm):
    row = compare(arm, {0: [1, 1], 1: [1, 0]}, {UNSEEDED: [0, 0]})
    assert (row["value"], row["seeds"]) == (0.75, {"0": 1, "1": 0.5})


def test_one_run_on_each_side_is_one_seed(arm):
    assert compare(arm, {0: [1, 1]}, {1: [1, 0]})["seeds"] == {"0": 0.5}
    assert compare(arm, {0: [1, 1], 2: [1, 0]}, {1: [0, 0]})["seeds"] == {"1": 0.75}


def test_seeds_that_share_no_item_give_no_row(arm, capsys):
    assert not list(arm_rows(arm("a", {0: [1, []], 1: [[], 1]}), 0))
    assert "a gets no success on id" in capsys.readouterr().err


def test_data_sets_of_one_name_are_both_kept(tmp_path):
    def both(name, values, versus=()):
        folders = [
            stored(tmp_path / name / source, [value], items=digest, settings={"questions": source})
            for source, digest, value in zip(("gsm", "math"), ("aa", "bb"), values, strict=False)
        ]
        return ArmResults(name, versus, {0: folders})

    arms = [both("a", [1, 0], ("b",)), both("b", [0])]
    assert {r["env"]: r["value"] for r in arm_rows(arms[0], 0)} == {"gsm (aa)": 1, "math (bb)": 0}
    assert [(r["env"], r["value"]) for r in differences(arms, 0)] == [("gsm (aa)", 1)]


def test_other_data_is_never_paired(arm):
    assert not list(differences([arm("a", {0: [1]}, ("b",)), arm("b", {0: [0]}, items="other")], 0))


def test_equal_arms_rarely_get_a_verdict(arm):
    draws = np.random.default_rng(0).integers(2, size=(60, 2, 24)).tolist()
    verdicts = [compare(arm, {0: one}, {0: two})["verdict"] for one, two in draws]
    assert verdicts.count(UNDECIDED) >= 55

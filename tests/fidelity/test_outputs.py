"""Tests the measure on arrays: each kind of output forgives what users do not notice, and nothing else."""

import numpy as np
import pytest

from encircle.fidelity.meanings import PROBABILITIES, Meaning
from encircle.fidelity.outputs import all_parts, measure_outputs


def measured(got, want, **meaning):
    return all_parts(measure_outputs({"y": got}, {"y": want}, {"y": Meaning(**meaning)}))


def detections(scores, seed=0):
    boxes = np.random.default_rng(seed).uniform(0, 640, (len(scores), 4))
    return np.concatenate([boxes, np.array(scores)[:, None]], 1)[None]


def test_scores_beside_boxes_are_measured_by_themselves():
    want = np.random.default_rng(0).random((1, 6, 100)) * np.array([640] * 4 + [1] * 2)[:, None]
    figures = measured([np.rint(want / 2.5) * 2.5], [want])
    assert figures["y[:, 0:4]"] > 40
    assert figures["y[:, 4:6]"] < 1


def test_an_offset_of_logits_does_not_hide_their_distribution():
    want, other = np.random.default_rng(0).normal(-100, 3, (2, 8, 50))
    figures = measured([other], [want], are_logits=True)
    assert figures["y"] > 25
    assert figures["softmax(y)"] < 3


def test_indices_count_as_right_or_wrong():
    want = np.arange(1000, 1100)
    assert measured([want + (want % 10 == 0)], [want], are_decisions=True) == {"y": pytest.approx(10)}


def test_rows_may_change_places_and_those_at_the_threshold_may_differ():
    want = detections([*np.linspace(0.9, 0.5, 10), *np.linspace(0.02, 0.01, 40)])
    got = np.concatenate([want[:, 9::-1], detections([0.015] * 37, seed=1)], 1)
    assert set(measured([got], [want], row_axis=1).values()) == {np.inf}


@pytest.mark.parametrize("fault", ["no rows", "other boxes", "no scores", "invented rows"])
def test_ruined_rows_are_seen(fault):
    want = detections(np.linspace(0.9, 0.3, 12))
    got = {
        "no rows": want[:, :0],
        "other boxes": detections(np.linspace(0.9, 0.3, 12), seed=1) * [1, 0.3, 1, 0.3, 1],
        "no scores": want * [1, 1, 1, 1, 0],
        "invented rows": np.concatenate([want, detections([0.9] * 12, seed=1)], 1),
    }[fault]
    assert min(measured([got], [want], row_axis=1).values()) < 10


def test_a_rounded_length_has_slack_but_the_signal_still_counts():
    def tone(length):
        return np.sin(np.arange(length) / 7)[None]

    noise = np.random.default_rng(0).permutation(tone(1040), axis=1)
    assert measured([tone(1040)], [tone(1000)], has_rounded_length=True)["y"] > 20
    for ruined in (tone(1300), 0 * tone(1040), noise):
        assert measured([ruined], [tone(1000)], has_rounded_length=True)["y"] < 10
    assert measured([tone(1040)], [tone(1000)])["y"] == -np.inf


def test_scores_may_move_a_little_but_may_not_vanish():
    want = np.tile(np.float32([[100], [0.02]]), 2000)
    want[1, :3] = 0.9
    pieces = np.array([[0], [PROBABILITIES]])

    def of_scores(scores):
        outputs = {"y": [np.stack([want[0], scores])]}
        return measure_outputs(outputs, {"y": [want]}, {"y": Meaning(pieces=pieces)})["y"]["y[1]"]

    assert 20 < of_scores(want[1] + 0.02) < 30
    assert of_scores(0 * want[1]) < 5

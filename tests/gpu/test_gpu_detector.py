"""The detector's training and scoring on a CUDA card, with a tiny random RoBERTa."""

import pytest
from card import DEVICE, TINY_MODE, needs_device
from tiny_training import made_up_rows, tiny_detector

from contextclaim_nb.detector import Detector

pytestmark = needs_device


@pytest.mark.parametrize("accel", ["true", "false"])
def test_a_detector_trained_on_the_card_scores_as_on_a_cpu(accel, tmp_path, tmp_path_factory):
    folder, texts = tiny_detector(tmp_path_factory), made_up_rows()["clean"]

    def probabilities(*settings):
        return list(Detector.load(folder, settings=settings, cache=tmp_path).predict(texts)["probability"])

    expected = probabilities("device=cpu", "precision=fp32", "accel=false")
    assert len(set(expected)) > 1
    found = probabilities(f"device={DEVICE}", f"accel={accel}", *["precision=fp32"] * TINY_MODE)  # a card chooses it
    assert found == pytest.approx(expected, abs=2e-4)  # they have four places

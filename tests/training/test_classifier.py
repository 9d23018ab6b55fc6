import dataclasses

import numpy as np
import pytest
from scipy import stats

import jaxpure
from jaxpure.checkpoints.loading import open_model
from jaxpure.errors import InputError
from jaxpure.models.adapters import predict_all
from jaxpure.training.classifier import train_classifier
from jaxpure.training.settings import ClassifierTraining
from tests import support

LABELS = np.arange(32) % 3
IMAGES = support.images(32) * (0.5 + 0.5 * np.eye(3, dtype=np.float32)[LABELS])[:, None, None]


@pytest.mark.slow
def test_training_learns_and_resumes_exactly(cli, tmp_path):
    np.savez(tmp_path / "toy.npz", images=IMAGES, labels=LABELS)
    settings, steps = ClassifierTraining(data=str(tmp_path / "toy.npz"), epochs=8, batch=4), support.Steps()
    with pytest.raises(KeyboardInterrupt):
        train_classifier(settings, tmp_path / "stopped", support.Steps(stop_at=20))
    train_classifier(settings, tmp_path / "stopped", steps)
    assert steps == list(range(17, 65))

    options = ("--data", tmp_path / "toy.npz", "--test-data", tmp_path / "toy.npz", "--epochs", 8, "--batch", 4)
    result = cli("train", "classifier", *options, "--out", tmp_path / "whole")
    assert result.status == 0, result.err
    assert open_model(tmp_path / "whole/model").digest() == open_model(tmp_path / "stopped").digest()
    right = np.equal(predict_all(jaxpure.load_classifier(tmp_path / "whole/model"), IMAGES), LABELS)
    assert f"Accuracy: {right.mean():.2%}" in result.out
    assert stats.binomtest(int(right.sum()), len(right), 1 / 3, "greater").pvalue < 1e-6

    with pytest.raises(InputError, match="epochs was 8 and is now 9"):
        train_classifier(dataclasses.replace(settings, epochs=9), tmp_path / "whole", steps)

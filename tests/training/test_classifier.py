import numpy as np
import pytest
from scipy import stats

import jaxpure
from jaxpure.checkpoints.loading import open_model
from jaxpure.data.dataset import Dataset
from jaxpure.errors import InputError
from jaxpure.runs.inputs import predict_all
from jaxpure.training.classifier import Recipe, train_classifier
from tests import support

LABELS = np.arange(32) % 3
IMAGES = support.images(32) * (0.5 + 0.5 * np.eye(3, dtype=np.float32)[LABELS])[:, None, None]


def test_training_learns_and_resumes_exactly(cli, tmp_path):
    data, recipe, steps = Dataset.from_arrays("toy", IMAGES, LABELS), Recipe(epochs=8, batch=4), []

    def stop(step, loss):
        if step == 20:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_classifier(data, recipe, tmp_path / "stopped", stop)
    resumed = train_classifier(data, recipe, tmp_path / "stopped", lambda step, loss: steps.append(step))
    assert steps == list(range(17, 65))

    np.savez(tmp_path / "toy.npz", images=IMAGES, labels=LABELS)
    options = ("--data", tmp_path / "toy.npz", "--test-data", tmp_path / "toy.npz", "--epochs", 8, "--batch", 4)
    result = cli("train", "classifier", *options, "--out", tmp_path / "whole")
    assert result.status == 0, result.err
    assert open_model(tmp_path / "whole/model").digest() == resumed.digest()
    right = np.equal(predict_all(jaxpure.load_classifier(tmp_path / "whole/model"), IMAGES), LABELS)
    assert f"Accuracy: {right.mean():.2%}" in result.out
    assert stats.binomtest(int(right.sum()), len(right), 1 / 3, "greater").pvalue < 1e-6

    with pytest.raises(InputError, match="epochs is 8 there and 9 now"):
        train_classifier(data, Recipe(epochs=9, batch=4), tmp_path / "whole", stop)

"""That a pack gives back what it was given, up to the rounding that it states."""

import zipfile

import numpy as np
import pytest

from benchmarks import packed, rounding
from jaxpure.errors import InputError


@pytest.fixture
def weights():
    """Output channels of very different sizes, of which one is dead and one has a single large weight."""
    random = np.random.default_rng(0)
    kernel = random.standard_normal((3, 3, 2000, 6)) * [1e-12, 1e-3, 1, 50, 0, 0]
    kernel[0, 0, 0, 5] = -3
    arrays = {"bias": random.standard_normal(6), "kernel": kernel, "scalar": np.array(0.1)}
    return {name: array.astype(np.float32) for name, array in arrays.items()}


def stored_and_read(weights, rounds):
    return rounding.decode(rounding.encode(weights, rounds=rounds), {name: w.shape for name, w in weights.items()})


def test_weights_that_are_not_rounded_come_back_exactly(weights):
    np.testing.assert_equal(stored_and_read(weights, False), weights)


def test_each_channel_is_rounded_by_the_stated_share_of_its_own_size(weights):
    found = stored_and_read(weights, True)
    errors, sizes = (
        np.linalg.norm(each.reshape(-1, 6).astype(float), axis=0)
        for each in (found["kernel"] - weights["kernel"], weights["kernel"])
    )
    np.testing.assert_allclose(errors[:4] / sizes[:4], 1 / (rounding.LEVELS * 12**0.5), rtol=0.02)
    assert errors[4] == 0
    assert errors[5] < 1e-4
    np.testing.assert_equal([found["bias"], found["scalar"]], [weights["bias"], weights["scalar"]])


def test_a_rounded_weight_takes_little_more_than_its_entropy(weights):
    kernel = weights["kernel"][..., :4]
    bits = 8 * sum(part.size for part in rounding.encode({"kernel": kernel}, rounds=True).values()) / kernel.size
    assert bits < np.log2(rounding.LEVELS * np.sqrt(2 * np.pi * np.e)) + 0.25


def test_a_damaged_pack_is_refused(tmp_path, weights):
    path = tmp_path / "pack.zip"
    packed.write_content(path, {"score": rounding.encode(weights, rounds=True)}, np.zeros((2, 4, 4, 3), np.uint8))
    with pytest.raises(InputError, match="not a complete pack"):
        packed.read_manifest(path)
    packed.add_manifest(path, {"note": "text"})
    assert packed.read_manifest(path)["note"] == "text"
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert zipfile.is_zipfile(path)
    with pytest.raises(InputError, match="score/integers fails its checksum"):
        packed.read_manifest(path)

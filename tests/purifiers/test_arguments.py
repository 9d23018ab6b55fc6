import jax
import numpy as np
import pytest

import jaxpure
from jaxpure.data.pictures import to_bytes
from tests import support

PIXELS, KEYS = to_bytes(support.images(2)), jaxpure.image_keys(0, [0, 1])


def called(name):
    if name == "pgd":
        return lambda keys, x: jaxpure.pgd(support.logits, x, [0, 1], keys, iterations=1)
    if name == "gains":
        return lambda keys, x: jaxpure.gains(support.curved_score, keys, x, 2).rms
    return jaxpure.load_purifier(name, support.score)


@pytest.mark.parametrize("name", ["none", "blur", "diffusion:horizon=2", "pgd", "gains"])
def test_uint8_images_give_the_result_of_their_floats(name):
    np.testing.assert_allclose(called(name)(KEYS, PIXELS), called(name)(KEYS, PIXELS / np.float32(255)), atol=1e-5)


@pytest.mark.parametrize("name", ["diffusion:horizon=2", "pgd", "gains"])
@pytest.mark.parametrize(
    ("keys", "images", "message"),
    [
        (jax.random.key(0), PIXELS, "a single key. Use jaxpure.image_keys"),
        (jax.random.PRNGKey(0), PIXELS, "a single key"),
        (KEYS[:1], PIXELS, r"shape \(1,\)"),
        (KEYS, PIXELS.astype(np.float32), "Divide them by 255"),
        (KEYS, PIXELS.astype(np.int32), "not int32"),
        (KEYS, PIXELS[0], "a batch of shape"),
        (KEYS, PIXELS.transpose(0, 3, 1, 2), "a batch of shape"),
    ],
)
def test_other_mistakes_are_named(name, keys, images, message):
    with pytest.raises(jaxpure.InputError, match=message):
        called(name)(keys, images)


def test_older_keys_and_no_keys_for_a_fixed_purifier_still_do():
    purify = called("diffusion:horizon=2")
    np.testing.assert_array_equal(purify(jax.random.key_data(KEYS), PIXELS), purify(KEYS, PIXELS))
    np.testing.assert_array_equal(called("blur")(None, PIXELS), called("blur")(KEYS, PIXELS))


def test_one_row_for_a_whole_batch_is_refused():
    with pytest.raises(jaxpure.InputError, match=r"score returns float32 of shape \(1, 8, 8, 3\)"):
        jaxpure.diffusion_purifier(lambda x, s: -x[:1], 2)(KEYS, PIXELS)
    with pytest.raises(jaxpure.InputError, match=r"of shape \(2, classes\)"):
        jaxpure.pgd(lambda x: support.logits(x)[:1], PIXELS, [0, 1])

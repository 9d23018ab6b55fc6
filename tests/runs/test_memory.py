"""The batch that fits a device, and going on when it does not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from jaxpure.data.pictures import to_bytes
from jaxpure.devices import memory
from jaxpure.devices.sharding import Sharded
from jaxpure.models import adapters
from jaxpure.study.parsing import parse_study
from jaxpure.study.run import open_study
from tests import support
from tests.hardware import full_memory
from tests.runs.jobs import command
from tests.support import flags

GB = 10**9


def test_jax_own_errors_are_told_from_others():
    with pytest.raises(jax.errors.JaxRuntimeError) as at_first_call:
        jnp.zeros(2**48, jnp.uint8).block_until_ready()
    assert memory.out_of_memory(at_first_call.value)
    assert memory.out_of_memory(full_memory())
    assert not memory.out_of_memory(ValueError("shapes differ"))


@pytest.mark.parametrize(
    ("weights", "per_image", "first", "expected", "asked"),
    [
        (0.1, 0.1, 4, 256, [4, 256]),
        (2, 1, 4, 32, [4, 32]),
        (0, 2, 256, 16, [256, 16]),
        (55, 0.1, 256, 32, [256, 128, 64, 32]),
        (0, 100, 4, 1, [4, 1]),
    ],
)
def test_the_batch_fills_three_quarters_of_the_device(weights, per_image, first, expected, asked, monkeypatch):
    monkeypatch.setattr(memory, "device_bytes", lambda: 80 * GB)
    compiled = []
    assert memory.fitting_batch(lambda n: compiled.append(n) or int((weights + per_image * n) * GB), first) == expected
    assert compiled == asked


def test_compiling_that_runs_out_of_memory_halves_the_batch(monkeypatch):
    def needed(batch):
        if batch > 64:
            raise full_memory()
        return GB

    monkeypatch.setattr(memory, "device_bytes", lambda: 80 * GB)
    assert memory.fitting_batch(needed, 4) == 64


@given(st.integers(0, 9), st.integers(1, 300), st.integers(1, 64))
def test_equal_parts_hold_every_row_in_order(first, count, most):
    parts = memory.equal_parts(range(first, first + count), most)
    assert parts.shape[1] <= most
    assert len(parts) == -(-count // most)
    assert list(parts.flat) == [min(row, first + count - 1) for row in range(first, first + parts.size)]


def device_of(monkeypatch, size):
    monkeypatch.setattr(memory, "device_bytes", lambda: size)


@pytest.mark.slow
def test_a_study_takes_the_batch_whose_compiled_program_fits(toy, tmp_path, monkeypatch):
    content = toy | {"horizons": 5, "images": 48, "control_images": 0, "horizon": {}}
    job = open_study(parse_study(content, {"batch": 16}), tmp_path).job
    device_of(monkeypatch, int(1.05 * job.memory(job.plan({})) / 0.75))
    assert memory.default_batch(support.SIZE) == 1
    assert open_study(parse_study(content, {}), tmp_path).job.batch in (8, 16)
    assert open_study(parse_study(content, {"batch": 3}), tmp_path).job.batch == 3


@pytest.mark.slow
def test_an_evaluation_grows_its_batch_on_a_roomy_device(cli, toy, tmp_path, monkeypatch):
    device_of(monkeypatch, 2**28)
    result = cli(*command("attack", toy, tmp_path)[:-2], "--dry-run")
    assert result.status == 0, result.err
    assert "Compiling with a batch size of 1 to" in result.err
    assert "Compiling with a batch size of 256 to" in result.err


@pytest.mark.parametrize("images_that_fit", [40, 1000])
def test_predictions_take_what_fits(images_that_fit, monkeypatch):
    images, predict, sizes = support.images(300), adapters._predict, []
    device_of(monkeypatch, images_that_fit * images[0].nbytes / 0.75)

    def watched(logits, part):
        sizes.append(len(part))
        return predict(logits, part)

    watched.lower = predict.lower
    monkeypatch.setattr(adapters, "_predict", watched)
    found = adapters.predict_all(jax.tree_util.Partial(support.logits), images)
    np.testing.assert_array_equal(found, support.logits(images).argmax(1))
    assert len(set(sizes)) == 1
    assert min(images_that_fit, 256) / 4 < sizes[0] <= images_that_fit


@pytest.fixture
def fits_at_most(monkeypatch):
    """Every program on more images than that fails as on a full device."""

    def limited(run, most):
        def call(self, *arguments):
            if self._padded(arguments)[1] > most:
                raise full_memory()
            return run(self, *arguments)

        return call

    def limit(most):
        for name in ("__call__", "timed"):
            monkeypatch.setattr(Sharded, name, limited(getattr(Sharded, name), most))

    return limit


@pytest.mark.slow
def test_purify_goes_on_with_fewer_pictures(cli, fits_at_most, tmp_path):
    (tmp_path / "in").mkdir()
    for index, image in enumerate(support.images(5)):
        Image.fromarray(to_bytes(image)).save(tmp_path / f"in/{index}.png")
    job = ["purify", tmp_path / "in", "--score", "tests.support:score", "--horizon", 5]
    assert cli(*job, "--out", tmp_path / "roomy").status == 0
    fits_at_most(2)
    result = cli(*job, "--out", tmp_path / "tight")
    assert "continuing with --batch 2" in result.err
    for index in range(5):
        assert (tmp_path / f"tight/{index}.png").read_bytes() == (tmp_path / f"roomy/{index}.png").read_bytes()
    fits_at_most(0)
    result = cli(*job, "--out", tmp_path / "full")
    assert (result.status, result.err.splitlines()[-1]) == (
        1,
        "Error: The device is out of memory even with --batch 1.",
    )


@pytest.mark.parametrize("name", ["horizon", "evaluate"])
def test_a_dry_run_comes_down_to_the_batch_that_fits(name, cli, toy, fits_at_most):
    fits_at_most(2)
    attack = ("--attack", "pgd") if name == "evaluate" else ()
    result = cli(name, *flags(toy), *attack, "--horizons", 5, "--images", 8, "--batch", 8, "--dry-run")
    assert result.status == 0, result.err
    assert "continuing with --batch" in result.err


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/job/step", {"job/step/memory.max": "max\n", "job/memory.max": "5000\n", "other/memory.max": "1\n"}),
        ("5:cpu:/a\n4:memory:/not/mounted\n0::/", {"memory/memory.limit_in_bytes": "5000\n"}),
    ],
)
def test_a_control_group_limits_the_memory_of_a_cpu(own, files, tmp_path):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(memory._control_group_limits(tmp_path / "own", tmp_path)) == [5000]

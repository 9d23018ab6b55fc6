"""On an accelerator a short chunk is filled up, so that it takes a program that is already compiled."""

import jax
import pytest

from jaxpure.devices.sharding import Sharded
from jaxpure.inputs.precision import resolve
from jaxpure.runs.study_files import read_study
from jaxpure.study.measurements import measurements_of
from jaxpure.study.parsing import parse_study
from jaxpure.study.plan import plan
from jaxpure.study.run import open_study
from tests.runs.jobs import assert_same


@pytest.fixture
def paper(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    study = parse_study(read_study("paper"), {})
    precisions = {each.work: resolve("auto", each.work, "gpu") for each in measurements_of(study)}
    return lambda done, batch=256: plan(study, precisions, done, batch)


def shape(chunk):
    return type(chunk.computation), chunk.computation.precision, chunk.computation.lanes, chunk.width


@pytest.mark.slow
@pytest.mark.parametrize("batch", [64, 256])
def test_the_paper_takes_few_shapes_and_little_padding(batch, paper):
    chunks = paper({}, batch)
    assert len(set(map(shape, chunks))) <= 7
    assert sum(chunk.evaluations for chunk in chunks) < 1.02 * sum(chunk.work for chunk in chunks)


@pytest.mark.slow
def test_a_resumed_run_takes_the_chunks_that_were_left(paper):
    chunks, done = paper({}), {}
    for chunk in chunks[: len(chunks) // 2]:
        for name in chunk.measurements:
            done.setdefault(name, set()).update(chunk.rows)
    left = [(shape(chunk), chunk.rows, chunk.measurements) for chunk in chunks[len(chunks) // 2 :]]
    assert [(shape(chunk), chunk.rows, chunk.measurements) for chunk in paper(done)] == left


def test_padding_changes_no_record(toy, tmp_path, monkeypatch):
    content = toy | {"horizons": 5, "images": 5, "control_images": 0, "coupling": "independent", "trajectory": {}}
    padded, sizes = Sharded._padded, set()

    def watched(self, arguments):
        arguments, count = padded(self, arguments)
        sizes.update(len(x) for x in arguments if jax.dtypes.issubdtype(getattr(x, "dtype", int), jax.dtypes.prng_key))
        return arguments, count

    monkeypatch.setattr(Sharded, "_padded", watched)
    for platform, expected in (("cpu", {2, 3}), ("gpu", {3})):
        sizes.clear()
        monkeypatch.setattr(jax, "default_backend", lambda platform=platform: platform)
        run = open_study(parse_study(content, {"batch": 3, "precision": "float32"}), tmp_path / platform)
        run.execute(lambda total: lambda done: None)
        assert sizes == expected
    assert_same(tmp_path / "cpu", tmp_path / "gpu")

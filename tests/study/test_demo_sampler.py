"""The demo takes its accuracies with the posterior sampler, unless its folder or a flag says otherwise."""

import json

import pytest

from jaxpure.runs.run import Run
from tests.support import flags


@pytest.fixture
def demo(cli, toy, tmp_path, monkeypatch):
    """Begins the demo's folder, and gives the sampler that each experiment would run."""

    def begun(*more):
        samplers = {}

        def execute(run, begin):
            run.folder.describe(run.description.as_json())
            for computation in (chunk.computation for chunk in run.remaining()):
                samplers.update({own.experiment: computation.study.sampler for own in computation.measurements})

        monkeypatch.setattr(Run, "execute", execute)
        monkeypatch.setattr("jaxpure.cli.studies._written_report", lambda folder: None)
        result = cli("run", "demo", *flags(toy), "--out", tmp_path, *more)
        assert result.status == 0, result.err
        return [samplers[name] for name in ("trajectory", "injection", "horizon", "damping")], result.err

    return begun


def test_in_a_new_folder(demo):
    assert demo()[0] == demo()[0] == ["euler", "euler", "posterior", "posterior"]


def test_in_a_folder_of_the_release(demo, tmp_path):
    demo()
    stored = json.loads((tmp_path / "run.json").read_text())
    del stored["settings"]["accuracy_sampler"]
    (tmp_path / "run.json").write_text(json.dumps(stored))
    assert demo()[0] == demo()[0] == ["euler"] * 4


def test_under_a_flag(demo):
    samplers, messages = demo("--sampler", "ddpm", "--stride", 20)
    assert samplers == ["ddpm"] * 4
    assert messages.count("A stride of 20 is too long for the ddpm sampler") == 1

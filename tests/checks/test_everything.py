"""The order of `benchmarks.everything`, its time limit and its resuming. Stages are stand-ins on a stand-in clock."""

import importlib.util
import math
import os
import shutil
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest

from benchmarks import everything, growing, packed
from benchmarks.watched import run_module
from jaxpure.errors import InputError

CHECKS = ["device_parity", "doctor", "side_by_side", "profile_step"]
STUDY = ["trajectory", "horizon", "damping", "injection"]


class Machine:
    """A check `takes` a minute unless stated. A growing stage has a table after 20 seconds, and uses its share."""

    def __init__(self, folder, monkeypatch):
        self.now, self.takes, self.failing, self.out, self.pack = 0.0, {}, [], folder / "out", folder / "pack.zip"
        self._monkeypatch = monkeypatch
        packed.write_content(self.pack, {}, np.zeros((2, 4, 4, 3), np.uint8))
        packed.add_manifest(self.pack, {})
        monkeypatch.setattr(everything, "time", types.SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(everything, "run_module", self._run_module)
        monkeypatch.setattr(everything, "_PUBLISHING_SECONDS", math.inf)

    def _run_module(self, words, environment, show, goes_on, grace):
        assert importlib.util.find_spec(words[0])
        flags = dict(zip(words, words[1:], strict=False))
        stage = words[1] if words[0] in ("jaxpure", "benchmarks.growing") else words[0].removeprefix("benchmarks.")
        self.seconds[stage] = 0
        show(f"output of {stage}\n")
        while self.seconds[stage] < max(20, self.takes.get(stage, float(flags.get("--seconds", 60)))):
            if not goes_on():
                return None
            self.now += 1
            self.seconds[stage] += 1
            if "--seconds" in flags and self.seconds[stage] == 20:
                for name in ("tables.md", "run/attacked/images.npy"):
                    (path := Path(flags["--out"], name)).parent.mkdir(parents=True, exist_ok=True)
                    path.write_text(f"table of {stage}")
        return int(stage in self.failing)

    def call(self, *flags, with_pack=True):
        """The seconds of each stage that ran, in their order."""
        self.seconds = {}
        words = ["everything", "--out", self.out, *["--pack", self.pack] * with_pack, *flags]
        self._monkeypatch.setattr(sys, "argv", list(map(str, words)))
        everything.main()
        return self.seconds

    def made_bare(self):
        """Empty the output folder, and return the copy of its archive that came back."""
        kept = shutil.copy(self.out / "results.zip", self.out.parent)
        shutil.rmtree(self.out)
        return kept


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def test_the_stages_run_in_order_and_fill_the_time_limit(machine):
    seconds = machine.call()
    assert list(seconds) == [*CHECKS, *STUDY, "auto"]
    assert 19 * 60 < machine.now < 20 * 60
    assert seconds["auto"] > 4 * 60  # The checks were quick, and passed their time on.
    assert {path.name for path in machine.out.glob("[!.]*")} == {"tables.md", "results.zip", "everything.log"}
    assert all(text in (machine.out / "tables.md").read_text() for text in ("output of doctor", "table of damping"))
    with zipfile.ZipFile(machine.out / "results.zip") as archive:
        assert [name for name in archive.namelist() if "attacked" in name] == ["auto/run/attacked/images.npy"]


def test_two_calls_on_bare_machines_share_one_plan_and_a_third_extends_it(machine):
    flags = "--minutes", 9.5, "--total-minutes", 19
    first = machine.call(*flags)
    assert machine.now < 9.5 * 60
    second = machine.call(*flags, "--resume", machine.made_bare())
    assert [*first, *second] == [*CHECKS, *STUDY, "auto"]
    assert 9 * 60 < sum(second.values()) < 9.5 * 60
    assert first["trajectory"] > 2 * 60  # Its share of one call would be under a minute.
    assert "table of trajectory" in (machine.out / "tables.md").read_text()
    assert list(machine.call("--minutes", 9.5)) == [*STUDY, "auto"]


def test_a_stopped_check_runs_again_but_one_that_hangs_does_not_take_every_call(machine):
    machine.takes["doctor"] = math.inf
    assert list(machine.call("--minutes", 3)) == ["device_parity", "doctor"]
    assert "`doctor`: stopped by the time limit" in (machine.out / "tables.md").read_text()
    assert list(machine.call("--minutes", 9)) == ["doctor"]
    assert list(machine.call("--minutes", 9)) == [*CHECKS[2:], *STUDY, "auto"]


def test_a_stage_that_fails_stops_no_other_and_is_not_forgotten(machine):
    machine.failing = ["side_by_side"]
    for expected in ([*CHECKS, "fast_paths", "gain_cost", "attack_cost", "translated", "scaling"], []):
        with pytest.raises(SystemExit, match="^Failed: side_by_side$"):
            machine.call(with_pack=False)
        assert list(machine.seconds) == expected
    machine.failing = []
    assert list(machine.call("--stages", "side_by_side", with_pack=False)) == ["side_by_side"]


def test_results_of_other_inputs_are_refused(machine):
    machine.call("--stages", "doctor")
    with pytest.raises(InputError, match="made with a different --tiny"):
        machine.call("--tiny")
    machine.made_bare()
    with pytest.raises(InputError, match="not a complete results.zip"):
        machine.call("--resume", machine.pack)


def test_a_stage_grows_by_horizons_and_then_by_images_up_to_the_papers_size():
    sizes = [(*step.flags["horizons"], step.flags["images"]) for step in growing.steps("injection", 1000, tiny=False)]
    assert sizes[:5] == [(100, 32), (200, 32), (300, 32), (400, 32), (100, 64)]
    assert sizes[-1] == (400, 500)
    assert [step.flags["images"] for step in growing.steps("trajectory", 200, tiny=False)] == [32, 160, 200]


def test_a_module_that_does_not_stop_is_asked_and_then_killed(tmp_path):
    program = "import os, signal, time\nsignal.signal(signal.SIGTERM, lambda *_: print('asked'))\nprint(os.getpid())\n"
    (tmp_path / "stubborn.py").write_text(program + "time.sleep(600)")
    lines = []
    assert run_module(["stubborn"], {"PYTHONPATH": str(tmp_path)}, lines.append, lambda: not lines, 0.5) is None
    assert lines[1:] == ["asked\n"]
    with pytest.raises(ProcessLookupError):
        os.kill(int(lines[0]), 0)

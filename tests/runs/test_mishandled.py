"""Run folders whose files were copied, altered or lost."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from jaxpure.runs.folder import RunFolder
from jaxpure.storage import files
from tests.support import flags

COMMANDS = {
    "horizon": ("horizon", "--horizons", 2, "--iterations", 2, "--coupling", "shared", "--batch", 2),
    "evaluate": ("evaluate", "--purifier", "none", "--attack", "pgd", "--iterations", 2),
}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(cli, toy, out):
    return lambda name, *more: cli(*COMMANDS[name], *flags(toy), "--images", 4, "--out", out, *more)


def table(out, name):
    return pd.read_csv(out / f"{name}.csv")


def test_a_copied_chunk_counts_once(run, cli, out):
    run("horizon")
    before, chunk = table(out, "horizon"), min((out / "records").iterdir())
    evaluations = files.read_json(out / "run.json")["evaluations"]
    copy = shutil.copytree(chunk, chunk.with_name(f"{chunk.name} (1)"))
    assert f"{copy} is a copy" in run("horizon").err
    pd.testing.assert_frame_equal(table(out, "horizon"), before)
    assert files.read_json(out / "run.json")["evaluations"] == evaluations

    files.write_json(copy / "chunk.json", files.read_json(copy / "chunk.json") | {"seconds": 99})
    refused = cli("report", out)
    assert refused.status == 2
    assert "both contain records of the same images" in refused.err


def alter(path, change, *, hashed):
    if path.suffix == ".npy":
        np.save(path, change(np.load(path)))
        if not hashed:
            path.with_suffix(".sha256").unlink()
    else:
        with np.load(path) as stored:
            arrays = {key: stored[key] for key in stored if hashed or key != "sha256"}
        np.savez(path, **arrays | {"images": change(arrays["images"])})


def images_in(path):
    return np.load(path) if path.suffix == ".npy" else dict(np.load(path))["images"]


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_altered_attacks_are_made_again_and_strays_passed_over(name, run, toy, out):
    run(name)
    before, path = table(out, name), min((out / "attacked").rglob("*.np?"))
    attacked, clean = images_in(path), np.load(toy["data"])["images"]
    shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
    for change, hashed, is_redone in (
        (lambda images: clean[: len(images)], True, True),
        (lambda images: images * np.nan, False, True),
        (lambda images: 1 - images, False, True),
        (lambda images: images, False, False),  # As the first release wrote it.
    ):
        alter(path, change, hashed=hashed)
        shutil.rmtree(out / "records")
        result = run(name)
        assert (result.status, f"{path} is damaged or altered" in result.err) == (0, is_redone)
        np.testing.assert_array_equal(images_in(path), attacked)
        pd.testing.assert_frame_equal(table(out, name), before)


@pytest.mark.slow
def test_a_lost_description_strands_nothing(run, cli, out):
    run("horizon")
    chunks = set((out / "records").iterdir())
    for lose in ((out / "run.json").unlink, lambda: (out / "run.json").write_text("")):
        lose()
        assert cli("report", out).status == 0
        assert "seed was 0 and is now 1" in run("horizon", "--seed", 1).err
        assert run("horizon").status == 0
        assert json.loads((out / "run.json").read_text())["settings"]["seed"] == 0

    for name in ("run.json", ".run.json"):
        (out / name).unlink()
    refused = run("horizon")
    assert refused.status == 2
    assert "add --adopt" in refused.err
    assert run("horizon", "--adopt").status == run("horizon").status == 0
    assert set((out / "records").iterdir()) == chunks
    assert "seed was 0" in run("horizon", "--adopt", "--seed", 1).err


def test_an_emptied_folder_is_new(run, out):
    run("evaluate")
    for path in files.visible(out):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert run("evaluate", "--seed", 1).status == 0


def test_the_chunks_are_not_listed_after_each_one(run, out, monkeypatch):
    listings, totals, listed, update = [], [], RunFolder._chunks, RunFolder.update_totals
    monkeypatch.setattr(RunFolder, "_chunks", lambda self: listings.append(1) or listed(self))
    monkeypatch.setattr(RunFolder, "update_totals", lambda *given: totals.append(given[2]) or update(*given))
    run("horizon", "--images", 24)
    assert len(listings) < 8 < len(totals)
    assert totals[-1].evaluations == files.read_json(out / "run.json")["evaluations"]

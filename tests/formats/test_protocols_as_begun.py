"""Folders that a release began on three images. Each stored table is what that release made of it with five."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import jaxpure
from jaxpure.api.kinds import kind_of
from jaxpure.data.loading import load_data
from jaxpure.report.content import content_of, settings_display
from jaxpure.report.joining.folders import StoredRun
from jaxpure.runs.study_files import read_study
from tests import support

HERE = Path(__file__).parent
DATA = HERE / "thousand.npz"
NAMES = ["lee-kim-2", "diffpure-2", "first-images-2"]


def copy_of(name, tmp_path, lost=False):
    folder = shutil.copytree(HERE / name, tmp_path / "run")
    if lost:
        (folder / "run.json").unlink()
    return folder


def parsed(name, folder, without=(), **flags):
    ((section, table),) = read_study(str(HERE / f"{name}.toml")).items()
    content = {section: {key: value for key, value in table.items() if key not in without}}
    return kind_of(content), kind_of(content).parse(content, {"data": str(DATA)} | flags, folder)


def opened(name, folder, **flags):
    kind, settings = parsed(name, folder, **flags)
    return kind.open(settings, folder)


@pytest.mark.parametrize("lost", [False, True], ids=["described", "adopted"])
@pytest.mark.parametrize("name", NAMES)
def test_a_folder_goes_on_with_its_own_images(name, lost, tmp_path):
    folder = copy_of(name, tmp_path, lost)
    for _ in range(2):  # The first call writes the description in today's format.
        run = opened(name, folder, images=5, adopt=lost)
        assert set(run.job.data.ids) == set(pd.read_csv(HERE / f"{name}.csv").image)
        assert {chunk.rows for chunk in run.remaining()} == {range(3, 5)}
        run.folder.describe(run.description.as_json())


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("lee-kim-2", {}, range(512)),
        ("diffpure-2", {}, np.random.RandomState(0).choice(1000, 200, replace=False)),
        ("diffpure-2", {"attack": "autoattack-rand"}, np.random.RandomState(0).choice(1000, 512, replace=False)),
        ("first-images-2", {}, range(500)),
    ],
)
def test_a_folder_keeps_its_default_count(name, flags, expected):
    _, settings = parsed(name, HERE / name, without=("images", "offset"), **flags)
    assert list(settings.select_images(load_data(str(DATA))).ids) == list(expected)


def test_a_folder_keeps_its_clipping_sampler_surrogate_and_scoring(tmp_path):
    diffpure, rounds = opened("lee-kim-2", copy_of("lee-kim-2", tmp_path)).job.plans
    assert (diffpure.defence.purify.clips, rounds.defence.purify.clips) == (True, True)
    surrogate = rounds.view.purify.sampler
    assert (surrogate.name, surrogate.stride, len(surrogate.rounds), rounds.options.scoring) == ("ddpm", 5, 8, "mean")


@pytest.mark.parametrize(
    ("name", "departures"),
    [
        (
            "lee-kim-2",
            [
                "subset_seed (protocol: 0)",
                "scoring (protocol: majority for multi-round)",
                "the clip of diffpure (protocol: false)",
                "the sampler of multi-round (protocol: posterior)",
                "the clip of multi-round (protocol: false)",
                "the surrogate of multi-round (protocol: merged)",
            ],
        ),
        ("diffpure-2", ["images (protocol: 5 subsets of 200)", "subset_size (protocol: 200)"]),
    ],
)
def test_its_report_says_where_it_departs_from_the_protocol(name, departures):
    run = StoredRun.read(HERE / name)
    notes = " ".join(content_of([run]).leads[0].notes)
    assert [text for text in [*departures, "started by an earlier release"] if text not in notes] == []
    assert ["protocol_version", "1", "* protocol: 2"] in settings_display(run.description).rows


def test_a_certification_of_the_first_images_says_so():
    rows = {row[0]: row[1:] for row in settings_display(StoredRun.read(HERE / "first-images-2").description).rows}
    assert rows["skip"][0] == "1"
    assert "every 20th image" in rows["skip"][1]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_folder_extends_as_its_release_would(name, without_checks, tmp_path):
    result = jaxpure.run(HERE / f"{name}.toml", copy_of(name, tmp_path), data=DATA, images=5)
    expected = pd.read_csv(HERE / f"{name}.csv", dtype=str)
    records = result.records("certify" if "wins" in expected else "evaluate")[expected.columns].astype(str)
    assert sorted(records.to_numpy().tolist()) == sorted(expected.to_numpy().tolist())


def test_work_without_labels_goes_on_in_a_folder_whose_pictures_once_had_the_label_zero(tmp_path):
    """A class folder called 0 gives the digest that `images/` had."""
    for index in range(2):
        (tmp_path / "data" / "0").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (index, 9, 9)).save(tmp_path / "data" / "0" / f"{index}.png")
    flags = {"score": support.score, "data": tmp_path / "data", "horizons": 2, "epsilons": 0.1, "positions": 0.5}
    flags |= {"coupling": "shared", "control_images": 0}
    jaxpure.run("injection", tmp_path / "run", images=1, **flags)
    (tmp_path / "data" / "0").rename(tmp_path / "data" / "images")
    (tmp_path / "data" / "labels.csv").touch()
    assert jaxpure.run("injection", tmp_path / "run", images=2, **flags).records("injection").image.nunique() == 2

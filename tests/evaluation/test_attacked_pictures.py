"""A folder of attacked pictures is paired with the clean pictures by name."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from jaxpure.attacks.attacked_files import AttackedFile
from jaxpure.data.dataset import Dataset
from jaxpure.data.loading import load_data
from jaxpure.errors import InputError
from jaxpure.names import Named
from jaxpure.threats.norms import threat_model
from tests.support import flags

LABELS = np.arange(6) % 3
ONE_HOT = np.eye(3, dtype=np.uint8)[:, None, None]
CLEAN = np.tile((40 + 30 * np.arange(6, dtype=np.uint8))[:, None, None, None] + 2 * ONE_HOT[LABELS], (1, 8, 8, 1))
ATTACKED = CLEAN + 6 * ONE_HOT[(LABELS + (np.arange(6) < 2)) % 3]
"""The class is the brightest channel. The first two images are broken, and each is far from all other images."""


def save(folder, pattern, images):
    for index, image in enumerate(images):
        path = folder / pattern.format(label=LABELS[index], index=index, turn=index // 3)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return str(folder)


def opened(folder, clean):
    return AttackedFile.open(Named(folder, folder), clean, threat_model("linf", 1))


@pytest.mark.parametrize(
    ("clean", "attacked"),
    [
        ("{label}/p{index}.png", "p{index}.png"),
        ("{label}/p{index}.bmp", "attacked/P{index}.PNG"),
        ("{label}/{turn}.bmp", "eps8/{label}/{turn}.png"),
        ("{label}/images/p{index}.bmp", "{label}/p{index}.bmp.png"),
    ],
)
def test_each_selected_image_gets_the_picture_of_its_name(clean, attacked, tmp_path):
    source = load_data(save(tmp_path / "clean", clean, CLEAN))
    folder, selected = save(tmp_path / "adv", attacked, ATTACKED), source.select(4, subset_seed=1)
    file = opened(folder, selected)
    np.testing.assert_array_equal(file.of(selected.ids), ATTACKED[selected.ids] / np.float32(255))
    assert file.sha256 == opened(folder, source).sha256
    assert file.sha256 != opened(save(tmp_path / "adv", attacked, CLEAN[:1]), source).sha256


@pytest.mark.parametrize(
    ("clean", "attacked", "message"),
    [
        ("{label}/p{index}.png", ["{index}.png"], "no image file for 6 of the 6 selected images, such as 0/p0.png"),
        ("{label}/{turn}.png", ["{turn}.png"], "0.png in .* matches both 0/0.png and 1/0.png"),
        ("{label}/{turn}.png", ["0/{turn}.png"], "no image file for 4 of the 6"),
        (
            "{label}/p{index}.bmp",
            ["p{index}.png", "p{index}.tif"],
            "p0.png and p0.tif .* could both be the attacked version",
        ),
        (
            "{label}/p{index}.png",
            ["clean/p{index}.png", "pgd/p{index}.png"],
            "could both be the attacked version of 0/p0.png",
        ),
    ],
)
def test_a_missing_or_ambiguous_picture_is_refused(clean, attacked, message, tmp_path):
    source = load_data(save(tmp_path / "clean", clean, CLEAN))
    for pattern in attacked:
        folder = save(tmp_path / "adv", pattern, ATTACKED)
    with pytest.raises(InputError, match=message):
        opened(folder, source)


def test_pictures_are_never_paired_by_position(tmp_path):
    with pytest.raises(InputError, match="clean.npz has no file names. Give the clean images as a folder"):
        opened(save(tmp_path, "{index}.png", ATTACKED), Dataset.from_arrays("clean.npz", CLEAN, LABELS))


def test_pictures_that_cannot_be_the_attacks(tmp_path):
    source = load_data(save(tmp_path / "clean", "{label}/p{index}.png", CLEAN))
    with pytest.raises(InputError, match=r"shape \(4, 4, 3\)"):
        opened(save(tmp_path / "small", "p{index}.png", ATTACKED[:, :4, :4]), source)
    file = opened(save(tmp_path / "adv", "p{index}.png", ATTACKED), source)
    assert "JPEG" in file.why_not_within(threat_model("linf", 4 / 255), source)


@pytest.mark.usefixtures("without_checks")
def test_the_command_scores_a_folder_of_pictures(cli, toy, tmp_path):
    settings = toy | {"data": save(tmp_path / "clean", "{label}/p{index}.bmp", CLEAN), "purifier": "none"}
    folder = save(tmp_path / "adv", "p{index}.png", ATTACKED[:5])
    result = cli("evaluate", *flags(settings), "--attacked", folder, "--out", tmp_path / "run")
    assert result.status == 0, result.err
    table = pd.read_csv(tmp_path / "run" / "evaluate.csv").query("scoring == 'mean'")
    assert table[["images", "clean", "robust"]].values.tolist() == [[5, 1, 0.6]]

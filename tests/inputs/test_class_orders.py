"""Class folders get the classifier's numbers for their classes."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import jaxpure
from jaxpure.data.dataset import Dataset
from jaxpure.inputs.class_names import CIFAR10, usual_classes
from jaxpure.inputs.class_orders import ClassOrders
from jaxpure.inputs.opening import open_inputs
from jaxpure.inputs.settings import InputSettings
from jaxpure.inputs.torch_models import TorchModel
from jaxpure.names import Named
from tests import support


class Settings(InputSettings):
    images = None


def by_brightness(classes):
    """Class c is the flat image of brightness 20 c."""
    return lambda x: -jnp.square(255 / 20 * x.mean((1, 2, 3))[:, None] - jnp.arange(classes))


ten_classes = by_brightness(10)


def folders(root, classes, each=4):
    for name, number in classes.items():
        (root / name).mkdir(parents=True)
        for index in range(each):
            colour = (20 * number, 20 * number + 1, 20 * number)
            Image.new("RGB", (4, 4), colour).save(root / name / f"{index}.png")
    return root


def opened(root, outputs, **flags):
    settings = Settings(classifier=Named("net", by_brightness(outputs)), data=str(root), **flags)
    return open_inputs(settings, ["classifier"])


def accuracy(inputs):
    return (inputs.logits(inputs.data.floats()).argmax(1) == inputs.data.labels).mean()


def test_some_of_the_classes_keep_the_numbers_that_they_have_in_the_data_set(tmp_path):
    root = folders(tmp_path / "some", {"Plane": 0, "cat": 3, "HORSE": 7, "truck": 9})
    inputs = opened(root, 10)
    assert (accuracy(inputs), inputs.warnings) == (1, [])
    assert opened(root, 10, classes=[9]).data.labels.tolist() == [9] * 4


def test_unknown_names_of_too_few_classes_are_refused_unless_the_order_is_stated(tmp_path):
    root = folders(tmp_path / "some", {"ant": 0, "bee": 1, "cat": 2})
    with pytest.raises(
        jaxpure.InputError, match="class 'ant'.* 3 classes and the classifier has 10.*--class-order natural"
    ):
        opened(root, 10)
    assert accuracy(opened(root, 10, class_order="natural")) == accuracy(opened(root, 3)) == 1


def orders(names, classes, own=None):
    data = Dataset.from_arrays("data", np.zeros((len(names), 4, 4, 3), np.uint8), np.arange(len(names)), tuple(names))
    return ClassOrders.of(data, TorchModel("net", None, False, origin={"classes": own}), classes)


@pytest.mark.parametrize(
    ("names", "classes", "own", "expected"),
    [
        (["n01440764", "n03888257"], 1000, None, [0, 701]),  # Imagenette's tench and parachute.
        (["n01443537-goldfish", "English_springer"], 1000, "imagenet", [1, 217]),
        (["aquarium fish", "worm"], 100, None, [1, 99]),
        (["cat", "dog"], 3, ["Dog", "fox", "Cat"], [2, 0]),
        (["cat", "dog"], 10, ["dog", "cat", *"abcdefgh"], [1, 0]),
        (["cat", "dog"], 2, None, [0, 1]),
        (["3", "5"], 10, None, [0, 1]),
    ],
)
def test_names_are_matched(names, classes, own, expected):
    found = orders(names, classes, own)
    assert found.labels(found.chosen(None)).tolist() == expected


@pytest.mark.parametrize(
    ("names", "classes", "own"),
    [
        (["crane", "tench"], 1000, None),  # The bird or the machine.
        (["ant", "cat", "dog"], 3, ["cat", "dog", "fox"]),
        (["cat", "ship"], 10, ["cat", *"abcdefghi"]),
    ],
)
def test_names_that_are_ambiguous_or_contradict_the_classifier_are_refused(names, classes, own):
    with pytest.raises(jaxpure.InputError, match="does not match exactly one class"):
        orders(names, classes, own).chosen(None)


def test_cifar100_is_in_alphabetical_order():
    names = [aliases[0] for aliases in usual_classes(100)]
    assert names == sorted(set(names)) and len(names) == 100


@pytest.mark.parametrize("names", [["ant", "Bee", "cow", "Doe"], [str(number) for number in range(12)]])
def test_the_images_decide_between_our_order_and_torchvisions(names, tmp_path):
    ours = folders(tmp_path / "ours", {name: number for number, name in enumerate(names)})
    theirs = folders(tmp_path / "theirs", {name: number for number, name in enumerate(sorted(names))})
    inputs = opened(ours, len(names))
    assert (accuracy(inputs), inputs.warnings) == (1, [])
    with pytest.raises(jaxpure.InputError, match="of 0% .* of 100% with --class-order torchvision"):
        opened(theirs, len(names))
    inputs = opened(theirs, len(names), class_order="torchvision")
    assert (accuracy(inputs), inputs.warnings) == (1, [])
    assert "continues with the setting" in opened(theirs, len(names), class_order="natural").warnings[0]


def test_too_few_images_to_decide_give_a_warning(tmp_path):
    inputs = opened(folders(tmp_path / "few", {"ant": 1, "Bee": 0}, each=1), 2)
    assert "does not show which numbering" in inputs.warnings[0]


def test_a_classifier_that_was_trained_on_the_folders_of_a_subset_is_not_given_other_labels(tmp_path):
    root = folders(tmp_path / "some", {"cat": 0, "dog": 1, "ship": 2})
    with pytest.raises(jaxpure.InputError, match="of 100% with --class-order natural"):
        opened(root, 10)


@pytest.mark.parametrize("top", [9, 10])
def test_labels_that_count_from_one_are_noticed(top, tmp_path):
    numbers = np.arange(40) % top
    images = np.broadcast_to((20 * numbers).astype(np.uint8)[:, None, None, None], (40, 4, 4, 3))
    np.savez(tmp_path / "data.npz", images=images, labels=numbers + 1)
    with pytest.raises(jaxpure.InputError, match="--first-label 1"):
        opened(tmp_path / "data.npz", 10)
    assert accuracy(opened(tmp_path / "data.npz", 10, first_label=1)) == 1


def test_warnings_about_inputs_reach_the_page_and_the_tables_and_outlast_a_resume(tmp_path, without_checks):
    root = folders(tmp_path / "few", {"ant": 0, "Bee": 1}, each=1)
    (root / "ant" / "notes.txt").touch()
    flags = {"classifier": by_brightness(2), "data": root, "purifier": "none", "attack": "pgd", "iterations": 1}
    for images in (1, 2):
        result = jaxpure.run("evaluate", tmp_path / "run", images=images, **flags)
    texts = [
        " ".join(result.warnings),
        pd.read_csv(tmp_path / "run" / "evaluate.csv").warning[0],
        *((tmp_path / "run" / name).read_text() for name in ("report.html", "latex/evaluate_paper.tex")),
    ]
    found = [("does not show which numbering" in text, "Skipped 1 file" in text) for text in texts]
    assert found == [(True, True)] * 4
    assert len(json.loads((tmp_path / "run" / "run.json").read_text())["input_warnings"]) == 2


def test_a_folder_keeps_the_labels_that_it_began_with(tmp_path):
    root, out = folders(tmp_path / "some", {"cat": 3, "dog": 5}, each=2), tmp_path / "run"
    flags = {"classifier": ten_classes, "data": root, "purifier": "none", "sigmas": 0.01, "samples": 20}
    jaxpure.run("certify", out, images=2, class_order="natural", **flags)
    description = json.loads((out / "run.json").read_text())
    del description["settings"]["class_order"]
    (out / "run.json").write_text(json.dumps(description))
    result = jaxpure.run("certify", out, images=4, **flags)
    assert sorted(result.records("certify").label) == [0, 0, 1, 1]
    assert any("continues to use those labels" in warning for warning in result.warnings)


@pytest.mark.slow
def test_cifar10_without_frogs(tmp_path):
    stored = np.load(support.shared("data/cifar10_test.npz"))
    for index, (image, label) in enumerate(zip(stored["images"][:64], stored["labels"], strict=False)):
        (tmp_path / "data" / CIFAR10[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "data" / CIFAR10[label] / f"{index}.png")
    shutil.rmtree(tmp_path / "data" / "frog")
    settings = Settings(classifier=str(support.shared("data/resnet20-12fca82f.th")), data=str(tmp_path / "data"))
    labels, reference = stored["labels"][:64], np.load(support.shared("data/resnet20_logits_first64.npy"))
    expected = (reference.argmax(1) == labels)[labels != CIFAR10.index("frog")].mean()
    assert accuracy(open_inputs(settings, ["classifier"])) == pytest.approx(expected)

"""A table of labels gives each image its own label, however it was saved, or a message with the cause."""

import logging

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import jaxpure
from jaxpure.data import limits
from jaxpure.data.loading import load_data
from jaxpure.errors import InputError
from jaxpure.training.batches import training_data
from jaxpure.training.settings import ClassifierTraining

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), np.uint8)
LABELS = np.array([2, 0, 3, 1, 1, 0, 2, 3, 3, 0, 1, 2])
NAMES = ("ant", "bee", "sea lion", "van")
SHUFFLED = [7, 2, 11, 0, 5, 9, 1, 10, 4, 8, 3, 6]
TABLE = pd.DataFrame({"label": LABELS})


def rows(template, heading=None, order=range(12)):
    """A line for each image. `i` is its position, `y` its label, `name` its class name and `t` another label."""
    values = ({"i": i, "i1": i + 1, "y": LABELS[i], "y1": LABELS[i] + 1, "t": (LABELS[i] + 1) % 4} for i in order)
    lines = [template.format(**value, name=NAMES[value["y"]]) for value in values]
    return "\n".join([heading] * (heading is not None) + lines) + "\n"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    np.save(folder / "array.npy", IMAGES)
    for name, pattern in (("flat", "p{}.png"), ("numbered", "{}.png")):
        (folder / name).mkdir()
        for index, image in enumerate(IMAGES):
            Image.fromarray(image).save(folder / name / pattern.format(index))
    return folder


@pytest.fixture
def load(sources, tmp_path):
    def load(source, text, **flags):
        (tmp_path / "table.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_data(str(sources / source), labels=str(tmp_path / "table.csv"), **flags)

    return load


def assert_whole(data, names=None):
    np.testing.assert_array_equal(data.images, IMAGES)
    np.testing.assert_array_equal(data.labels, LABELS)
    assert (data.labels.dtype, data.class_names) == (np.int32, names)


FOR_ARRAYS = {
    "pandas with its index": TABLE.to_csv(),
    "pandas, unnamed": pd.Series(LABELS).to_csv(),
    "pandas, unnamed and without index": pd.DataFrame(enumerate(LABELS)).to_csv(index=False),
    "pandas, shuffled": TABLE.iloc[SHUFFLED].to_csv(),
    "ids under a fresh index": TABLE.iloc[SHUFFLED].reset_index(names="id").to_csv(),
    "ids without a heading": rows("{i},{y}"),
    "shuffled ids from 1": rows("{i1}\t{y}", order=SHUFFLED),
    "shuffled ids last": rows("{y};{i}", "Kind;ImageId", SHUFFLED),
    "ids that are no positions": rows("{t}{i:02d},{y}", "index,label"),
    "quoted": rows('"{y}"', '"True class (0-3)"'),
    "a heading of several words": rows("{y}", "The true class"),
    "file names": rows("{y} p{i}.png"),
    "other columns": rows("{i},32,{y},0.{t}5", "id,width,Label,score"),
    "a title": "Labels, checked twice, in May\n\n" + rows("{i}, {y}", "id, digit"),
    "a spreadsheet": "\ufeff" + ("Labels;;\n" + rows("{i};{y};", "Nr;Klasse;") + ";;\n").replace("\n", "\r\n"),
    "savetxt": rows("{i:.3e} {y:.3e}", "# id label"),
    "one row": ",".join(map(str, LABELS)),
    "four to a row": "\n".join(" ".join(map(str, row)) for row in LABELS.reshape(3, 4)),
    "one-hot": pd.get_dummies(LABELS, dtype=int).to_csv(index=False, header=False),
    "one-hot with an index": pd.get_dummies(LABELS, dtype=int).to_csv(),
}
FOR_PICTURES = {
    "ImageNet's val.txt": rows("p{i}.png {y}", order=SHUFFLED),
    "a heading": rows("p{i}.png,{y}", "Bild,Ziffer", SHUFFLED),
    "no suffix": rows("p{i},{y}", "ImageId,TrueLabel", SHUFFLED),
    "another suffix and case": rows("P{i}.JPEG\t{y}", order=SHUFFLED),
    "leading folders": rows("/data/my set/p{i}.png|{y}", order=SHUFFLED),
    "Windows folders": rows("C:\\set\\p{i}.png;{y}", order=SHUFFLED),
    "the label first": rows("{y} ./p{i}.png", order=SHUFFLED),
    "an index": rows("{i},p{i}.png,{y}", ",file,digit"),
    "a repeated row": rows("p{i}.png,{y}", order=[*SHUFFLED, 3]),
    "both splits": rows("train/p{i}.png,{t}") + rows("flat/p{i}.png,{y}"),
}


@pytest.mark.parametrize("case", FOR_ARRAYS)
def test_tables_for_an_array(case, load):
    assert_whole(load("array.npy", FOR_ARRAYS[case]))


@pytest.mark.parametrize("case", FOR_PICTURES)
def test_tables_for_a_flat_folder(case, load):
    data = load("flat", FOR_PICTURES[case])
    assert_whole(data)
    assert list(data[3:5].files) == ["p3.png", "p4.png"]


def test_pictures_that_are_named_by_numbers_are_not_paired_with_the_index_or_the_labels(load):
    assert_whole(load("numbered", TABLE.iloc[SHUFFLED].reset_index(names="picture").to_csv()))
    assert_whole(load("numbered", rows("{y} {i}", order=SHUFFLED)))


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("array.npy", rows("{name}")),
        ("array.npy", rows("{name}", "animal")),
        ("array.npy", rows("{i},{name}", order=SHUFFLED)),
        ("flat", rows("p{i},{name}", "picture,animal", SHUFFLED)),
        ("flat", rows('p{i}.png "{name}"', order=SHUFFLED)),
        ("flat", pd.get_dummies(np.array(NAMES)[LABELS], dtype=float).rename("p{}".format).to_csv()),
    ],
    ids=range(6),
)
def test_class_names_are_numbered_in_sorted_order(source, text, load):
    assert_whole(load(source, text), NAMES)
    assert load(source, text, size=4).select(2).class_names == NAMES


def test_class_names_in_an_array(tmp_path):
    np.savez(tmp_path / "data.npz", images=IMAGES, labels=np.array(NAMES)[LABELS])
    assert_whole(load_data(str(tmp_path / "data.npz")), NAMES)


def test_rows_without_a_picture_keep_their_classes_and_are_reported(load, caplog):
    data = load("flat", "gone.png,aardvark\n" + rows("p{i}.png,{name}"))
    assert (data.class_names, list(data.labels)) == (("aardvark", *NAMES), list(LABELS + 1))
    (warning,) = (record.message for record in caplog.records if record.levelno == logging.WARNING)
    assert warning.startswith("1 of the 13 rows") and "gone.png" in warning


NIPS = rows(
    'p{i},https://example.org/{i},0.{t}1,{y1},{t},CC BY,"Name, {t}"',
    "ImageId,URL,x1,TrueLabel,TargetClass,License,Author",
    SHUFFLED,
)


@pytest.mark.parametrize(
    ("source", "text", "flags"),
    [
        ("flat", NIPS, {"label_column": "truelabel", "first_label": 1}),
        ("flat", NIPS, {"label_column": "4", "first_label": 1}),
        ("array.npy", rows("{y},{i}", order=SHUFFLED), {"label_column": "1", "first_label": 0}),
        ("array.npy", pd.Series(LABELS).to_csv(index=False), {"label_column": "0"}),
    ],
    ids=range(4),
)
def test_the_flags_settle_what_is_unclear(source, text, flags, load):
    assert_whole(load(source, text, **flags))


REFUSED = [
    ("flat", NIPS, {}, "could hold the labels: TrueLabel, TargetClass. Choose one with --label-column"),
    ("flat", NIPS, {"label_column": "Truth"}, "no column named 'Truth'.*ImageId, URL"),
    ("flat", NIPS, {"label_column": "8"}, "a number from 1 to 7"),
    ("flat", NIPS, {"label_column": "x1"}, "integer class numbers"),
    ("flat", rows("p{i}.png {y} {t}"), {}, "could hold the labels: 2, 3"),
    ("flat", rows("p{i}.png,{y},{t}", "file,label,target"), {}, "could hold the labels: label, target"),
    ("flat", rows("p{i}.png,{y}", order=range(10)), {}, "not have a row for 2 of the 12 images, such as .*p10.png"),
    ("flat", rows("p{i}.png,{y}") + "p3.png,2\n", {}, "gives .*p3.png two different labels"),
    ("flat", rows("a/p{i}.png,{y}") + rows("b/p{i}.png,{t}"), {}, "two different labels"),
    ("flat", rows("q{i}.png,{y}"), {}, "a file name and a label in each row"),
    ("numbered", rows("{y}"), {}, "a file name and a label in each row"),
    ("flat", rows("p{i}.png,{y}").replace("p4.png,1", "p4.png"), {}, "Label 5 of .* is empty"),
    ("flat", rows("p{i}.png,{name}").replace("p4.png,bee", "p4.png,NaN"), {}, "Label 5 of .* is 'NaN'"),
    ("flat", rows("p{i}.png,{name}").replace("p4.png,bee", "p4.png,Bee"), {}, "classes 'Bee' and 'bee'"),
    ("flat", rows("p{i}.png,{y}").replace("p4.png", "p,4.png"), {}, "Expected 2 fields in line 5, saw 3"),
    ("flat", rows("p{i}.png,{y}").encode("utf-16"), {}, "UTF-8"),
    ("array.npy", "\xa0\n,\n", {}, "does not contain any labels"),
    ("array.npy", rows("{y},{t}"), {}, "could hold the labels: 1, 2"),
    ("array.npy", rows("{i},{y}", order=range(6)), {}, "6 rows of labels for 12 images"),
    ("array.npy", rows("{name}", "label", range(11)), {}, "11 rows of labels for 12 images"),
    ("array.npy", pd.Series(LABELS).to_csv(index=False), {}, "13 rows of labels .* --label-column 0"),
    ("array.npy", rows("tensor({y})"), {}, r"Label 1 of .* is 'tensor\(2\)'"),
    ("array.npy", rows("{y}").replace("3", "x", 1), {}, "Label 3 of .* is 'x'"),
    ("array.npy", "".join(f"{i},{k}\n" for k, i in enumerate(SHUFFLED)), {}, "could hold the labels: 1, 2"),
    ("array.npy", "".join(f"{i},{k}\n" for k, i in enumerate(SHUFFLED)), {"label_column": "2"}, "heading 'id'"),
    ("array.npy", rows("{y}"), {"first_label": 1}, "contains the label 0, .* Leave out --first-label"),
    ("array.npy", rows("{name}"), {"first_label": 1}, "has class names"),
]


@pytest.mark.parametrize(("source", "text", "flags", "message"), REFUSED, ids=range(len(REFUSED)))
def test_unclear_tables_are_refused_with_their_cause(source, text, flags, message, load):
    with pytest.raises(InputError, match=message):
        load(source, text, **flags)


def test_a_column_needs_a_table(sources):
    with pytest.raises(InputError, match="does not have columns"):
        load_data(str(sources / "array.npy"), label_column="label")


def test_a_table_past_the_limit_is_not_read(load, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 3000)
    monkeypatch.setattr(pd, "read_csv", pytest.fail)
    with pytest.raises(InputError, match="table.csv expands"):
        load("flat", NIPS)


def test_names_that_recur_in_subfolders_need_their_subfolder(tmp_path):
    for index, image in enumerate(IMAGES):
        (tmp_path / "set" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "set" / "ab"[index % 2] / f"{index // 2}.png")
    lines = [f"old/{'ab'[index % 2]}/{index // 2}.png,{LABELS[index]}\n" for index in SHUFFLED]
    (tmp_path / "table.csv").write_text("".join(lines))
    assert_whole(load_data(str(tmp_path / "set"), labels=str(tmp_path / "table.csv")))
    (tmp_path / "table.csv").write_text(rows("{i}.png,{y}"))
    with pytest.raises(InputError, match="0.png in .* matches both .*a/0.png and .*b/0.png"):
        load_data(str(tmp_path / "set"), labels=str(tmp_path / "table.csv"))


def test_the_rows_of_another_split_are_not_taken(tmp_path):
    (tmp_path / "test").mkdir()
    Image.fromarray(IMAGES[0]).save(tmp_path / "test" / "0.png")
    (tmp_path / "train.csv").write_text("train/0.png,3\n")
    with pytest.raises(InputError, match="not have a row for 1 of the 1 images"):
        load_data(str(tmp_path / "test"), labels=str(tmp_path / "train.csv"))


def test_python_and_training_take_the_flags(sources, tmp_path):
    (tmp_path / "images.csv").write_text(NIPS)
    flags = {"labels": str(tmp_path / "images.csv"), "first_label": 1}
    np.testing.assert_array_equal(jaxpure.load_data(sources / "flat", label_column=4, **flags)[1], LABELS)
    assert_whole(training_data(ClassifierTraining(data=str(sources / "flat"), batch=4, label_column="4", **flags)))
    with pytest.raises(InputError, match="first_label must be from 0 to 1"):
        jaxpure.load_data(sources / "flat", first_label=2)

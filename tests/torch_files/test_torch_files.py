"""`torch.load` is the oracle."""

import argparse
import collections
import io
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jaxpure.errors import InputError
from jaxpure.torch_files import limits
from jaxpure.torch_files.reading import read_torch_file
from jaxpure.torch_files.values import Record
from tests.torch_files import fuzz

TYPES = ["float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"]


@st.composite
def views_of_one_storage(draw):
    shape = draw(st.lists(st.integers(0, 4), max_size=4))
    values = np.random.default_rng(draw(st.integers(0, 99))).uniform(0, 100, shape)
    whole = torch.tensor(values).to(getattr(torch, draw(st.sampled_from(TYPES))))
    view = whole.permute(draw(st.permutations(range(len(shape)))))
    view = view[tuple(slice(draw(st.integers(0, 1)), None, draw(st.integers(1, 2))) for _ in shape)]
    return whole, view, view.expand(2, *view.shape), torch.nn.Parameter(view, requires_grad=False)


@st.composite
def numpy_arrays(draw):
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    values = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    return values.astype(draw(st.sampled_from(["<f8", ">f4", "u1", "<i8", "?"])), order=draw(st.sampled_from("CF")))[()]


def containers(inner):
    mappings = st.dictionaries(st.text(max_size=4) | st.integers(), inner, max_size=3)
    return st.lists(inner, max_size=3) | st.tuples(inner, inner) | mappings | mappings.map(collections.OrderedDict)


PLAIN = st.none() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4) | st.binary(max_size=4)
CONTENTS = st.recursive(views_of_one_storage() | numpy_arrays() | PLAIN, containers, max_leaves=8)


def assert_same(ours, theirs):
    if isinstance(theirs, torch.Tensor):
        theirs = (theirs.float() if theirs.dtype == torch.bfloat16 else theirs).detach().numpy()
    if isinstance(theirs, np.ndarray | np.generic):
        assert (ours.shape, ours.dtype.name) == (theirs.shape, theirs.dtype.name)
        np.testing.assert_array_equal(ours, theirs)
    elif isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()))
    elif isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("torch") / "file.pt"


def read(path, content=None):
    if content is not None:
        path.write_bytes(content)
    return read_torch_file(path, 2**30)


@pytest.mark.parametrize("zipped", [True, False])
@given(content=CONTENTS, protocol=st.integers(2, 5))
def test_it_reads_what_torch_load_does(zipped, path, content, protocol):
    torch.save(content, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_same(read(path), torch.load(path, weights_only=False))


@given(content=CONTENTS, protocol=st.integers(2, 5))
def test_it_reads_a_plain_pickle(path, content, protocol):
    assert_same(read(path, pickle.dumps(content, protocol)), content)


def test_other_objects_are_records_and_may_hold_themselves(path):
    options = argparse.Namespace(lr=0.1)
    options.itself, tagged = options, torch.arange(3.0)
    tagged.tag = "mine"
    torch.save([options, tagged, torch._neg_view(torch.ones(2))], path)
    record, tensor, negated = read(path)
    assert (record.name, record.state["lr"], record.state["itself"]) == ("argparse.Namespace", 0.1, record)
    assert tensor.tolist() == [0, 1, 2]
    assert isinstance(negated, Record)


def test_nothing_is_called(path, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(MakesFolder(), path)
    assert read(path).arguments == [str(tmp_path / "ran")]
    assert not (tmp_path / "ran").exists()


class View:
    def __init__(self, *geometry):
        self.geometry = geometry

    def __reduce__(self):
        return torch._utils._rebuild_tensor_v2, (torch.zeros(6)._typed_storage(), *self.geometry, False, {})


@pytest.mark.parametrize("geometry", [(1, (6,), (1,)), (0, (2, 3), (4, 1)), (5, (2,), (-1,)), (-1, (1,), (1,))])
def test_a_view_cannot_leave_its_storage(geometry, path):
    torch.save(View(*geometry), path)
    with pytest.raises(InputError, match="beyond its storage|a size is not a whole number"):
        read(path)


@pytest.mark.parametrize(
    ("pickled", "message"),
    [
        (b"})" + b"\x85" * 100_000 + b"Ns", "nested more than 150 levels deep"),
        (b"]" * 1000 + b"a" * 999, "nested more than 150 levels deep"),
        (b"})q\x00" + b"h\x00\x86q\x00" * 60 + b"Ns", "more than 5,000,000 objects"),
        (b"Nr\xff\xff\xff\x7f", "an unexpected LONG_BINPUT"),
        (b"\x96" + (2**40).to_bytes(8, "little"), "truncated or damaged"),
        (b"".join(b"cm\nn%d\n0" % n for n in range(limits.MAX_NAMES + 1)) + b"N", "more than 2,000 classes"),
    ],
    ids=["deep key", "deep list", "doubling key", "far memo", "long bytes", "many names"],
)
def test_nesting_and_sizes_are_bounded(pickled, message, path):
    with pytest.raises(InputError, match=message):
        read(path, b"\x80\x02" + pickled + b".")


def test_a_false_frame_hides_nothing_from_the_check(path):
    """The frame ends inside the text, where the unpickler would lose its place."""
    text = "xxxxNr\x7f\x7f\x7f\x07.xxxxx"
    frame = b"\x95" + (6).to_bytes(8, "little")
    assert read(path, b"\x80\x04" + frame + b"\x8c" + bytes([len(text)]) + text.encode() + b".") == text


def test_a_compressed_file_is_refused_by_its_full_size(path):
    torch.save(torch.zeros(10**6), saved := io.BytesIO())
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as packed:
        for name in source.namelist():
            packed.writestr(name, source.read(name))
    assert read(path).shape == (10**6,)
    with pytest.raises(InputError, match="the limit is"):
        read_torch_file(path, 10**6)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_an_intact_file_of_an_unsupported_type_is_not_called_damaged(path):
    torch.save({"weight": torch.quantize_per_tensor(torch.ones(4), 0.1, 0, torch.quint4x2)}, path)
    with pytest.raises(InputError, match=r"storage type 'torch.QUInt4x2Storage', which jaxpure cannot read"):
        read(path)


def test_damaged_files_give_a_message(tmp_path):
    fuzz.write_examples(tmp_path)
    outcomes = collections.Counter(outcome for outcome, _ in zip(fuzz.trials(tmp_path, 0), range(600), strict=False))
    assert set(outcomes) == {"read", "refused"}

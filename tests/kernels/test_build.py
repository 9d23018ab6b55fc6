"""The CPU kernel as a compiled thing: its memory accesses, and what happens where it is missing or does not fit."""

import importlib.util
import os
import subprocess
import sys
import types

import jax
import numpy as np
import pytest
from flax import nnx

from jaxpure.kernels import choice
from jaxpure.kernels.cpu import library
from jaxpure.models import tuning
from jaxpure.models.layers import Conv
from tests.support import ROOT, error

FROM_THE_FUTURE = """
#include "xla/ffi/api/c_api.h"
extern "C" XLA_FFI_Error* jaxpure_forward(XLA_FFI_CallFrame* frame) {
  auto* asked = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start);
  asked->metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR + 1, 0};
  return nullptr;
}
"""


def compiled(source, target, *options):
    subprocess.run([os.environ.get("CXX", "c++"), "-std=c++17", *options, source, "-o", target], check=True)
    return target


@pytest.mark.slow
@pytest.mark.parametrize("cases", [60, 3000])
def test_odd_shapes_under_the_address_sanitizer(cases, tmp_path):
    options = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-DJAXPURE_ANY_PROCESSOR"]
    options += ["-Wno-psabi", f"-I{ROOT / 'jaxpure/kernels/cpu'}"]
    program = compiled(ROOT / "tests/kernels/odd_shapes.cc", tmp_path / "odd_shapes", *options)
    result = subprocess.run([program, str(cases)], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, f"{cases} cases agree\n"), result.stderr


def test_the_build_goes_on_without_a_compiler(tmp_path):
    command = [sys.executable, "setup.py", "build_ext", "--build-lib", tmp_path, "--build-temp", tmp_path]
    absent = os.environ | dict.fromkeys(("CC", "CXX"), "absent-compiler")
    result = subprocess.run(command, cwd=ROOT, env=absent, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert 'building extension "jaxpure.kernels.cpu._built" failed' in result.stderr


@pytest.mark.parametrize(
    ("state", "message"), [("absent", "C++17 compiler"), ("damaged", "this system"), ("newer", "API version")]
)
def test_without_a_usable_library_a_run_says_so_and_gives_the_same(state, message, tmp_path, monkeypatch, caplog):
    conv, x = Conv(64, 64, nnx.Rngs(0)), np.random.default_rng(0).standard_normal((1, 16, 16, 64), np.float32)
    fast = tuning.tuned(conv)
    assert [name.split()[0] for name in tuning.kernels_in(fast)] == ["fused-cpu"]
    expected = fast(x)

    (path := tmp_path / "library.cc").write_text(FROM_THE_FUTURE)
    if state == "newer":
        path = compiled(path, tmp_path / "library.so", "-shared", "-fPIC", f"-I{jax.ffi.include_dir()}")
    found, find = None if state == "absent" else types.SimpleNamespace(origin=str(path)), importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: found if "_built" in name else find(name, *rest)
    )
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    monkeypatch.setattr(choice, "_best_on_the_cpu", choice._best_on_the_cpu.__wrapped__)
    slow = tuning.tuned(conv)
    assert "networks will run more slowly" in caplog.text
    assert message in caplog.text
    assert tuning.kernels_in(slow) == ["winograd"]
    assert error(slow(x), expected) < 1e-5

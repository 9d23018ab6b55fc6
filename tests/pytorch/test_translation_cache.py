"""A translation is taken from the cache only by a module that computes the same, and the cache can do no harm."""

import gzip
import json
import math
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
from torch import nn

import jaxpure
from jaxpure.pytorch import translated, translation_cache
from jaxpure.pytorch.comparison import Agreement
from jaxpure.pytorch.fingerprint import fingerprint
from jaxpure.pytorch.modules import float_tensors, private_copy
from jaxpure.pytorch.program_json import ProgramJson
from jaxpure.pytorch.trial import try_module
from jaxpure.storage.download import cache_folder
from tests import support
from tests.pytorch import modules
from tests.pytorch.modules import Of, arrays, nchw

X, KEYS, SHAPE = support.images(3), jaxpure.image_keys(0, [4, 5, 6]), (8, 8, 3)
LIMIT = 2.0


def fingerprint_of(module, shape=SHAPE):
    module = private_copy(module if isinstance(module, nn.Module) else Of(module), torch.float32)
    found = fingerprint(try_module("It", module, "purifier", shape), shape, float_tensors(module))
    return found and found.sha256


def limited(self, x):
    return x.clamp(max=self.limit)


def with_buffer(limit):
    module = Of(limited)
    module.register_buffer("limit", torch.tensor(limit))
    return module


def with_hook(limit):
    module = nn.Identity()
    module.register_forward_hook(lambda _, inputs, output: output.clamp(max=limit))
    return module


def with_backward_hook(hook):
    def forward(_, x):
        if x.requires_grad:
            x.register_hook(hook)
        return 1 * x

    return forward


def wired(first):
    def forward(_, x):
        results = [x.clamp(max=2), x.clamp(max=3)]
        return x + results[first].detach()

    return forward


def written_through_a_view(channel):
    def forward(_, x):
        limits = torch.full((3, 1, 1), 2.0)
        limits[channel] = 3
        return x.clamp(max=limits)

    return forward


def with_two_weights(name):
    weights = {name: nn.Parameter(torch.ones(())) for name in "ab"}
    return Of(lambda self, x: x * getattr(self, name), **weights)


def seeding(seed):
    def forward(_, x):
        if seed:
            torch.manual_seed(seed)
        return x + 0 * torch.rand(1)

    return forward


def in_no_grad_alone(limit):
    return lambda _, x: x.clamp(max=2 if torch.is_grad_enabled() else limit)


CHANGES = {
    "code": (lambda function: lambda _, x: function(x), torch.abs, torch.relu),
    "a number": (lambda limit: Of(limited, limit=limit), 2.0, 3.0),
    "a plain tensor": (lambda limit: Of(limited, limit=torch.tensor(limit)), 2.0, 3.0),
    "a NumPy array": (lambda limit: lambda _, x: x.clamp(max=torch.from_numpy(np.float32([limit]))), 2, 3),
    "a parameter": (lambda limit: Of(limited, limit=nn.Parameter(torch.tensor(limit))), 2.0, 3.0),
    "a buffer": (with_buffer, 2.0, 3.0),
    "a weight's name": (with_two_weights, "a", "b"),
    "a hook": (with_hook, 2.0, 3.0),
    "a backward hook": (lambda limit: with_backward_hook(lambda g: g.clamp(max=limit)), 20.0, 30.0),
    "the wiring": (wired, 0, 1),
    "a write through a view": (written_through_a_view, 0, 1),
    "the generator": (seeding, None, 1),
    "the pass without autograd": (in_no_grad_alone, 2, 3),
    "batches": (lambda more: lambda _, x: x + more * (len(x) > 1), 0, 1),
}


@pytest.mark.parametrize(("make", "before", "after"), CHANGES.values(), ids=CHANGES)
def test_a_change_that_no_test_image_shows_changes_the_fingerprint(make, before, after):
    first, again, changed = (fingerprint_of(make(value)) for value in (before, before, after))
    assert first == again
    assert first and changed and first != changed


def test_so_do_a_global_and_the_image_size(monkeypatch):
    def forward(_, x):
        return x.clamp(max=LIMIT)

    found = {fingerprint_of(forward), fingerprint_of(forward, (4, 16, 3))}
    monkeypatch.setattr(sys.modules[__name__], "LIMIT", 3.0)
    assert len((found | {fingerprint_of(forward)}) - {None}) == 3


def test_so_does_a_write_that_no_operator_makes():
    def scaled(factor):
        array = np.ones(1, np.float32)

        def forward(_, x):
            array[0] = 1
            y = x * (shared := torch.from_numpy(array))
            array[0] = factor
            return y * shared

        return fingerprint_of(forward)

    assert len({scaled(1), scaled(2)} - {None}) == 2


@pytest.mark.parametrize(
    "forward",
    [
        lambda _, x: x if x.mean() < 2 else -x,
        lambda _, x: x if x.mean().tolist() < 2 else -x,
        lambda _, x: x if x.detach().numpy().mean() < 2 else -x,
        lambda _, x: x if len(x[x > 2]) == 0 else -x,
        lambda _, x: x + torch.rand(1, generator=torch.Generator()),
        with_backward_hook(lambda g: g if g.mean().tolist() < 2 else -g),
    ],
    ids=["item", "tolist", "numpy", "mask", "generator", "in the backward pass"],
)
def test_a_module_that_one_run_does_not_describe_has_no_fingerprint(forward):
    assert fingerprint_of(forward) is None


@pytest.mark.slow
def test_a_compiled_part_is_seen_and_the_observer_is_not_compiled():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def make(limit):
        inner = torch.compile(lambda x: x.clamp(max=limit), backend=backend)
        return try_module("It", Of(lambda _, x: inner(x)), "purifier", SHAPE)

    trials = [make(2), make(3)]
    graphs.clear()
    assert len({fingerprint(trial, SHAPE, {}).sha256 for trial in trials}) == 2
    assert graphs == []


@pytest.fixture
def exports(monkeypatch):
    """A list that gains an item whenever a module is exported."""
    programs, export = [], translated.export
    monkeypatch.setattr(translated, "export", lambda *given: programs.append(export(*given)) or programs[-1])
    return programs


def entries():
    return sorted((cache_folder() / "translations").glob("*"))


def translate(module):
    return jaxpure.load_purifier(module).network.translator.checked(SHAPE)


def doubling():
    return Of(lambda _, x: 2 * x)


def test_a_second_load_runs_the_same_program_without_exporting_or_storing_weights(exports):
    def forward(self, x):
        h = self.conv(x).clamp(min=-math.inf) + torch.tensor([1.0, 2, 3])[:, None, None]
        return self.unregistered[0](h.unfold(3, 2, 2).sum(-1).flatten(1)).square()

    torch.manual_seed(0)
    module = Of(forward, conv=nn.Conv2d(3, 3, 3, padding=1), unregistered=[nn.Linear(96, 500)])
    first, second = (jaxpure.load_classifier(module) for _ in range(2))
    gradient = jax.jit(lambda logits: jax.grad(lambda x: logits(x).sum())(X))
    assert gradient.lower(first).as_text() == gradient.lower(second).as_text()  # So the compile cache is hit too.
    assert len(exports) == 1
    np.testing.assert_allclose(second(X), arrays(module(nchw(X))), atol=1e-4)
    (entry,) = entries()
    assert len(gzip.decompress(entry.read_bytes())) < 20_000 < module.unregistered[0].weight.nbytes

    with torch.no_grad():
        module.unregistered[0].bias += 1
    np.testing.assert_allclose(jaxpure.load_classifier(module)(X), arrays(module(nchw(X))), atol=1e-4)


def test_weights_that_the_first_call_changes_are_not_taken_for_those_of_another_module():
    def forward(self, x):
        if self.is_new:
            self.gain.data.fill_(2)
            self.is_new = False
        return x * self.gain

    translate(Of(forward, gain=nn.Parameter(torch.tensor(2.0)), is_new=True))
    with pytest.raises(jaxpure.InputError, match="differ in their outputs"):
        translate(Of(forward, gain=nn.Parameter(torch.tensor(1.0)), is_new=True))
    assert len(entries()) == 1  # A refusal is not stored.


def test_other_software_and_parity_compare_again(exports, monkeypatch):
    monkeypatch.setattr(translated, "compare", lambda *_: Agreement(0.0, 0.0))
    translate(doubling())
    jaxpure.load_purifier(doubling()).network.translator.unchecked(SHAPE)
    assert len(exports) == 2
    changes = [(translation_cache, "_SOURCE", "edited"), (translated, "chosen_kernels", lambda _: ())]
    changes += [(library, "__version__", f"{library.__version__}.1") for library in (torch, jax)]
    for count, change in enumerate(changes, 3):
        monkeypatch.setattr(*change)
        translate(doubling())
        assert len(exports) == count


def test_a_damaged_entry_is_a_miss_and_is_replaced(exports, monkeypatch):
    expected = translate(doubling())
    monkeypatch.setattr(translated, "_fresh_translation", lambda *_: exports.append(None) or expected)
    (entry,) = entries()
    whole = entry.read_bytes()
    text = gzip.decompress(whole)
    damaged = [b"", whole[:-9], whole[:40] + bytes([whole[40] ^ 1]) + whole[41:]]
    edits = [(entry.name[:8].encode(), b"of other"), (b'"Named"', b'"eval"'), (text, b"[]"), (text, b"[" * 10_000)]
    damaged += [gzip.compress(text.replace(*edit)) for edit in edits]
    for count, content in enumerate(damaged, 2):
        entry.write_bytes(content)
        assert translate(doubling()) == translate(doubling()) == expected
        assert len(exports) == count


def test_a_cache_folder_that_cannot_be_written_does_no_harm():
    cache_folder().mkdir()
    (cache_folder() / "translations").touch()  # Permissions would not stop root.
    np.testing.assert_allclose(jaxpure.load_purifier(doubling())(KEYS, X), 2 * X)


def test_arguments_keep_their_types_and_others_are_not_stored():
    values = [1, 1.0, True, -0.0, math.nan, -math.inf, 2**63, "a", None, (1,), {0: [2]}, torch.int8, np.dtype(bool)]
    values += [2 - 1j, np.array(0.1, np.float32), np.arange(6).reshape(2, 3).T]
    convert = ProgramJson([])
    assert repr(json.loads(json.dumps(convert.encoded(values)), object_hook=convert.decoded)) == repr(values)
    with pytest.raises(TypeError, match="set cannot be stored"):
        convert.encoded([{1}])


SECOND_PROCESS = """
import sys, jax, jaxpure
from tests import support
from tests.pytorch import modules
from jaxpure.pytorch import translated

if sys.argv[1] == "second":
    translated.export = translated.compare = None
score = jaxpure.load_score(modules.FilteredUNet())
print(jax.jit(jax.grad(lambda x, score: score(x, 0.3).sum())).lower(support.images(2), score).as_text())
assert sys.argv[1] == "first" or "torch._dynamo" not in sys.modules
"""


@pytest.mark.slow
def test_a_second_process_lowers_the_same_program_from_the_cache():
    def run(which, seed):
        command, environment = [sys.executable, "-c", SECOND_PROCESS, which], os.environ | {"PYTHONHASHSEED": seed}
        result = subprocess.run(command, capture_output=True, text=True, cwd=support.ROOT, env=environment)
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert run("first", "1") == run("second", "2")


@pytest.mark.slow
def test_a_random_purifier_from_the_cache_draws_the_same_noise(exports):
    first, second = (jaxpure.load_purifier(modules.Noising())(KEYS, X) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert len(exports) == 1

import functools
import gc
import http.server
import os
import sys
import threading
import types

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import settings
from jax._src import compiler

from jaxpure.checkpoints.loading import locate
from jaxpure.cli.main import main
from jaxpure.devices.sharding import Sharded
from jaxpure.errors import RunError
from jaxpure.evaluation import judge
from jaxpure.models.lpips import LPIPS
from jaxpure.report.drawing import Drawn
from tests import support

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="Also run the slow tests, and render every figure.")
    parser.addoption("--slice", metavar="HASH", help="With --slow, run only the slow tests that a commit's hash picks.")


def pytest_configure(config):
    """All workers, the processes that tests start, and later test runs share one compile cache."""
    cache = {"compilation_cache_dir": str(config.cache.mkdir("compiled")), "persistent_cache_min_compile_time_secs": 0}
    for option, value in cache.items():
        os.environ[f"JAX_{option.upper()}"] = str(value)
        jax.config.update(f"jax_{option}", value)


def pytest_collection_modifyitems(config, items):
    kept = [item for item in items if not item.get_closest_marker("slow")]
    if commit := config.getoption("--slice"):
        kept = support.slice_of([item for item in items if item.get_closest_marker("slow")], commit)
    elif config.getoption("--slow"):
        return
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


def pytest_collection_finish():
    """Each full collection of garbage would otherwise walk all that the tests import, for most of a second."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _private_cache(tmp_path, monkeypatch):
    """It lies beside the test's folder, which many tests give as --out."""
    monkeypatch.setenv("JAXPURE_CACHE", f"{tmp_path}-cache")


@pytest.fixture(autouse=True)
def _default_precision():
    """A command sets it for its whole process, where it would hide a later test's product that states none."""
    yield
    jax.config.update("jax_default_matmul_precision", None)


@pytest.fixture(autouse=True, scope="module")
def _forget_programs():
    """JAX keeps every program that it has compiled, and the weights that it has seen with them. So does `Sharded`.

    Each program takes hundreds of memory mappings, and XLA crashes once a process has Linux's limit of 65,530.
    """
    yield
    jax.clear_caches()
    modules = [module for name, module in sys.modules.items() if name.startswith("jaxpure.") and module]
    for value in [value for module in modules for value in vars(module).values() if type(value) is Sharded]:
        value._compiled.clear()
    gc.collect()


@pytest.fixture(autouse=True)
def _each_figure_once(request, monkeypatch):
    if not (request.node.get_closest_marker("draws") or request.config.getoption("--slow")):
        monkeypatch.setattr(Drawn, "save", lambda self, folder: b"")


def _without_fusion_emitters(*, env_options_overrides=None, usual=compiler.get_compile_options, **others):
    """XLA's older CPU code generator compiles much faster. No public setting chooses it for some programs only."""
    overrides = {"xla_cpu_use_fusion_emitters": False} | dict(env_options_overrides or {})
    return usual(env_options_overrides=overrides, **others)


@pytest.fixture(autouse=True)
def _quick_compiling(request, monkeypatch):
    """A toy program takes longer to compile than to run. Tests of real networks compile as users do.

    With --slow, so do all tests of rounding.
    """
    slow = request.config.getoption("--slow")
    numerical = slow and request.path.parent.name in ("models", "kernels", "checks", "diffusion")
    as_users_do = numerical or "hub_weights" in request.fixturenames or request.node.get_closest_marker("optimised")
    jax.config.update("jax_disable_most_optimizations", not as_users_do)
    if not (as_users_do or slow) and jax.__version_info__ < (0, 11):
        monkeypatch.setattr(compiler, "get_compile_options", _without_fusion_emitters)


@pytest.fixture
def without_checks(monkeypatch):
    """For tests of an attack itself. The checks would compile, and run, further searches on its survivors."""
    monkeypatch.setattr(judge, "CHECKED_IMAGES", 0)


@pytest.fixture
def without_keeping(monkeypatch):
    """For tests in which a short chain stands for a long one, whose exact gradient recomputes its steps."""
    monkeypatch.setattr("jaxpure.attacks.defence.MOST_KEPT_STEPS", 0)


@pytest.fixture
def small_lpips(monkeypatch):
    """A random network of two narrow blocks in place of VGG-16, which also takes images of 8 pixels."""
    network = LPIPS(((16,), (16,)), nnx.Rngs(0))
    for module in ("jaxpure.threats.lpips", "jaxpure.blocks"):
        monkeypatch.setattr(f"{module}.load_lpips", lambda: network)
    return network


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        return types.SimpleNamespace(status=stopped.value.code, out=output.out, err=output.err)

    return run


@pytest.fixture(scope="session")
def hub_weights():
    try:
        return locate("ddpm-cifar10")[0]
    except RunError as error:
        support.unavailable(f"needs the Hugging Face hub: {error}")


@pytest.fixture(scope="session")
def toy_data(tmp_path_factory):
    """Images whose class is their brightest channel, by a margin that PGD can cross."""
    labels = np.arange(48) % 3
    images = support.images(48)
    images += 0.03 * np.eye(3, dtype=np.float32)[labels][:, None, None] + 0.5 - images.mean((1, 2), keepdims=True)
    path = tmp_path_factory.mktemp("data") / "toy.npz"
    np.savez(path, images=images, labels=labels)
    return path


@pytest.fixture(scope="session")
def toy(toy_data):
    """Study settings for the stand-in models."""
    return {"score": "tests.support:score", "classifier": "tests.support:logits", "data": str(toy_data)}


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A folder served over loopback."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "served").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield types.SimpleNamespace(folder=tmp_path / "served", url=f"http://127.0.0.1:{running.server_port}")
        running.shutdown()

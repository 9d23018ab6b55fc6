"""Programs lower for TPU and CUDA, on the paths that those devices take. test_scale.py does the studies' programs."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpure
from jaxpure.attacks import search
from jaxpure.attacks.catalogue import ATTACKS
from jaxpure.attacks.defence import Defence
from jaxpure.attacks.gradients import GRADIENTS
from jaxpure.attacks.settings import AttackSettings
from jaxpure.checkpoints.families import FAMILIES
from jaxpure.evaluation import gradient_check, scoring
from jaxpure.models.adapters import Classifier, ScoreModel
from jaxpure.models.tuning import tuned
from jaxpure.models.unet import UNet
from jaxpure.pictures import purify
from jaxpure.protocols import as_pytree
from jaxpure.study import gains
from jaxpure.training import loop
from tests import support
from tests.purifiers.test_suite import NAMES, built

KEYS, X, LABELS = jaxpure.image_keys(0, [0, 1]), support.images(2), np.array([0, 1])
LOGITS = as_pytree(support.curved_logits)
SMALL = {
    "ncsnpp": {"widths": (32, 32), "blocks": 1, "attention_levels": (1,)},
    "ddpm": {"widths": (32, 32), "blocks": 1, "attention_levels": (1,)},
    "adm": {"widths": (64, 64), "blocks": 1, "attention_levels": (1,)},
    "iddpm": {"widths": (32, 32), "blocks": 1, "attention_levels": (1,)},
    "edm": {"first_width": 32, "widths": (32, 32), "blocks": 1},
    "resnet": {"blocks": 1},
    "wideresnet": {"blocks": 1, "widen": 1},
    "bottleneck": {"depths": (1, 1, 1, 1), "width": 4},
    "swinv2": {"depths": (2, 1), "heads": (1, 1), "trained_windows": (0, 0), "width": 8},
    "convnet": {},
}


@pytest.fixture(autouse=True)
def _accelerator(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


def lowered(program, *arguments):
    """The program's text for TPU and CUDA. Exporting raises an error if it holds anything that only a CPU can run."""
    exported = jax.export.export(getattr(program, "program", program), platforms=["tpu", "cuda"])(*arguments)
    return exported.mlir_module()


def has_loop(text):
    """A chain, or an attack's iterations, must stay one loop on the device and not be unrolled."""
    return "stablehlo.while" in text


def lowered_search(purifier, attack, gradient, norm="linf"):
    settings = AttackSettings(norm=norm, eot=2, surrogate=2)
    view = GRADIENTS[gradient].view(purifier, LOGITS, settings)
    first = ATTACKS[attack].stages(settings, 5, 2, random=True)[0].search
    starting = (first, KEYS, X, LABELS, LABELS)
    lowered(search.first_state, *starting)
    return lowered(search.run_search, view, first, 1, jax.eval_shape(search.first_state, *starting))


def test_a_program_that_calls_the_cpu_kernel_does_not_lower():
    with pytest.raises(ValueError, match="jaxpure_"):
        lowered(jax.jit(lambda x: jax.ffi.ffi_call("jaxpure_forward", x)(x)), X)


@pytest.mark.parametrize("norm", ["linf", pytest.param("l2", marks=pytest.mark.slow)])
@pytest.mark.parametrize("attack", ["pgd", "bpda-eot", "apgd-t", "fab-t", "square", "diffattack"])
def test_attacks(attack, norm):
    assert has_loop(lowered_search(built("diffpure"), attack, "exact", norm))


@pytest.mark.parametrize("gradient", GRADIENTS)
def test_gradient_modes(gradient):
    assert has_loop(lowered_search(built("lm" if gradient == "smoothed" else "diffpure"), "pgd", gradient))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_purifiers_and_their_gradients(name):
    """The exact gradient of JPEG is zero, which would leave nothing of the defence in the program."""
    defence = Defence(built(name), LOGITS, unmasked=name == "jpeg")
    assert "stablehlo.tanh" in lowered(gradient_check._loss_gradient, defence, KEYS, X, LABELS)


def test_scoring_and_margins():
    assert has_loop(lowered(scoring.run_defence, Defence(built("diffpure"), LOGITS), KEYS, X))
    assert has_loop(lowered(purify._purified, built("diffpure"), KEYS, X))
    assert "stablehlo.tanh" in lowered(gains._margin_gradient, LOGITS, X, LABELS)


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"restorer", "energy"}))
def test_networks_and_their_gradients_in_half_precision(name):
    kind, config, *_ = FAMILIES[name]
    network = jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), kind(config(**SMALL[name])))
    network, size = tuned(network, "bfloat16"), network.config.image_size
    model, more = (ScoreModel(network), (0.1,)) if issubclass(kind, UNet) else (Classifier(network, (0,), (1,)), ())
    text = lowered(jax.jit(jax.grad(lambda x, model: model(x, *more).sum())), jnp.zeros((1, size, size, 3)), model)
    assert re.search(r"stablehlo\.(convolution|dot_general).*xbf16>", text)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        ["classifier", "--batch", 2],
        ["score", "--width", 4, "--blocks", 1, "--batch", 2],
        ["ebm", "--width", 4, "--batch", 2],
        ["oap-guided", "--classifier", "tests.support:logits", "--width", 4, "--blocks", 1, "--batch", 2],
    ],
    ids=lambda arguments: arguments[0],
)
def test_training(arguments, cli, toy_data, tmp_path, monkeypatch):
    class Lowered(BaseException):
        """The command would show an Exception from this file as the user's."""

    def take(self, batch, step):
        raise Lowered(lowered(self._update.func, *self._update.args, self.state, batch, step, 2))

    monkeypatch.setattr(loop.Updates, "take", take)
    with pytest.raises(Lowered, match=r"stablehlo\.(convolution|dot_general)"):
        cli("train", *arguments, "--data", toy_data, "--out", tmp_path / "out")

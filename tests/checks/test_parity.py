import numpy as np
import pytest
import torch

from jaxpure.checkpoints.foreign import from_tensors
from jaxpure.checkpoints.loading import open_model
from jaxpure.checkpoints.weights import read_weights
from jaxpure.checks.references import reference_module
from jaxpure.checks.torch_chain import TorchChain, noised
from tests.support import error, golden, recipe_tensors, tiny_score_file


def assert_reproduces(module, name):
    stored = np.load(golden(name))
    x = torch.tensor(stored["x"], requires_grad=True)
    y = module(x, torch.tensor(stored["t"]))
    y.backward(torch.tensor(stored["cotangent"]))
    assert max(map(error, y.detach().numpy(), stored["y"])) < 5e-5
    assert max(map(error, x.grad.numpy(), stored["grad_x"])) < 1e-4


@pytest.mark.parametrize("name", ["tiny_ddpmpp", "tiny_ncsnpp", "tiny_ncsnpp_fourier"])
def test_the_twin_reproduces_the_goldens(name):
    path = golden(f"{name}.pth")
    assert_reproduces(reference_module(open_model(path), path, "twin")[0], f"{name}.npz")


def test_the_twin_reproduces_a_golden_from_exported_weights():
    assert_reproduces(reference_module(open_model(golden("tiny_ddpmpp.pth")), None, None)[0], "tiny_ddpmpp.npz")


@pytest.mark.slow
def test_the_twin_reproduces_the_deep_model_from_exported_weights():
    tensors = recipe_tensors("ddpmpp_deep_manifest.json")
    del tensors["sigmas"]
    assert_reproduces(reference_module(from_tensors("deep", tensors, {}), None, None)[0], "ddpmpp_deep.npz")


def twin():
    return reference_module(open_model(tiny_score_file()), tiny_score_file(), None)[0]


@pytest.mark.slow
def test_the_pytorch_chain_reproduces_the_golden():
    stored, module = (
        {key: torch.tensor(value) for key, value in np.load(golden("sampler_textbook.npz")).items()},
        twin(),
    )
    chain, x = TorchChain(open_model(tiny_score_file())), noised(stored["x0"], 20, stored["e"])
    for t, z in zip(range(20, 0, -1), stored["z"], strict=True):
        x = chain.step(module, x, torch.tensor(t / 1000), z)
    assert error(x.numpy(), stored["states"][-1].numpy()) < 5e-5


def transposed_attention():
    module = twin()
    module.all_modules[9].NIN_1.W.copy_(
        torch.tensor(read_weights(tiny_score_file()).tensors["all_modules.9.NIN_1.W"].T)
    )
    return module


@pytest.mark.slow
def test_a_failure_names_the_first_layer_that_differs(cli):
    reference = "tests.checks.test_parity:transposed_attention"
    result = cli("parity", "--score", tiny_score_file(), "--reference", reference, "--horizon", 3)
    assert result.status == 1
    assert "The first layer that differs is all_modules.9," in result.out
    assert result.out.count("FAIL") == 5


@pytest.mark.slow
def test_the_real_model_against_diffusers(cli, hub_weights):
    result = cli("parity", "--horizon", 3)
    assert result.status == 0, result.out + result.err
    assert "compared with diffusers" in result.out
    assert result.out.count("pass") == 4


@pytest.mark.slow
@pytest.mark.parametrize("reference", ["diffusers", "tiny_ddim.npz"])
def test_the_ddim_layout(reference, cli):
    reference = golden(reference) if reference.endswith(".npz") else reference
    result = cli(
        "parity", "--score", golden("tiny_ddim.pt"), "--image-size", 16, "--reference", reference, "--horizon", 2
    )
    assert result.status == 0, result.out + result.err
    assert "jaxpure assumes schedule" in result.err


@pytest.mark.slow
def test_a_classifier_against_a_golden(cli):
    assert cli("parity", "--classifier", golden("tiny_wrn.pt"), "--reference", golden("tiny_wrn.npz")).status == 0
    assert cli("parity", "--classifier", golden("tiny_wrn.pt")).status == 2
    assert cli("parity", "--score", tiny_score_file(), "--reference", golden("tiny_wrn.npz")).status == 2

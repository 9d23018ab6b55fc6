import dataclasses
import hashlib

import jax
import numpy as np
import pytest
import torch

import jaxpure
from jaxpure.checkpoints.foreign import key_table
from jaxpure.checkpoints.keys import export
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.registry import MODELS
from jaxpure.errors import RunError
from jaxpure.models.resnet import ResNet, ResNetConfig
from jaxpure.storage.download import cache_folder, fetch


def test_the_default_classifier_is_downloaded_once(server, monkeypatch):
    model = Model(jax.tree.map(lambda leaf: np.ones(leaf.shape, np.float32), ResNet(ResNetConfig(blocks=1))))
    path = server.folder / "cifar10_resnet56-187c023a.pt"
    torch.save({key: torch.tensor(value) for key, value in export(model.network, key_table(model)).items()}, path)
    served = {"url": f"{server.url}/{path.name}", "sha256_prefix": hashlib.sha256(path.read_bytes()).hexdigest()[:8]}
    monkeypatch.setitem(MODELS, "cifar10-resnet56", dataclasses.replace(MODELS["cifar10-resnet56"], **served))
    jaxpure.load_classifier()
    path.unlink()
    logits = jaxpure.load_classifier("CIFAR10-ResNet56")
    assert (logits.mean, logits.std) == ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010))


@pytest.mark.parametrize(("name", "cause"), [("other.pt", "does not have the published SHA-256"), ("absent.pt", "404")])
def test_a_failed_download_leaves_nothing_and_says_where_the_file_goes(name, cause, server):
    (server.folder / "other.pt").write_bytes(b"not the published bytes")
    with pytest.raises(RunError, match=cause) as failure:
        fetch(f"{server.url}/{name}", "187c023a")
    assert str(cache_folder() / "downloads" / name) in str(failure.value)
    assert list((cache_folder() / "downloads").iterdir()) == []

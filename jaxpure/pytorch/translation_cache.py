"""Translations that passed their comparison, kept in the cache folder for later processes."""

import contextlib
import gzip
import hashlib
import json
import os
import platform
import zlib

import flax
import jax
import jaxlib
import numpy as np
import torch
from jax.extend.backend import get_backend

from jaxpure.devices.program_folder import source_digest
from jaxpure.kernels.choice import Kernels
from jaxpure.pytorch.comparison import Agreement
from jaxpure.pytorch.fingerprint import Fingerprint
from jaxpure.pytorch.program import Program
from jaxpure.pytorch.program_json import ProgramJson
from jaxpure.pytorch.values import Weights
from jaxpure.storage import files
from jaxpure.storage.download import cache_folder

_MOST_BYTES = 2**20
_DAMAGE = (OSError, EOFError, zlib.error, ValueError, TypeError, LookupError, RecursionError)
_JAX_SETTINGS = ("jax_enable_x64", "jax_default_matmul_precision", "jax_numpy_dtype_promotion")
_SOURCE = source_digest()
"""It is taken on import, since the files may change while the process runs."""


def _environment(kernels: Kernels) -> list[object]:
    """Everything besides the module that determines how it is exported and what its translation computes."""
    versions = [library.__version__ for library in (torch, jax, jaxlib, flax, np)]
    device = [jax.local_devices()[0].device_kind, get_backend().platform_version]
    processor = [platform.machine(), torch.backends.cpu.get_cpu_capability()]
    settings = [os.environ.get("XLA_FLAGS", ""), *(str(getattr(jax.config, name)) for name in _JAX_SETTINGS)]
    return [_SOURCE, versions, device, processor, settings, kernels]


class Entry:
    """The cache entry of one translation. `weights` and `kernels` are those with which the translation is checked."""

    def __init__(self, module: Fingerprint, weights: Weights, kernels: Kernels) -> None:
        key = hashlib.sha256(repr([module.sha256, _environment(kernels)]).encode())
        # The weights were copied on loading, so they differ from the module's if its first call changed them.
        for leaf in jax.tree.leaves(weights):
            key.update(np.ascontiguousarray(leaf).data)
        self._key = key.hexdigest()
        self._path = cache_folder() / "translations" / f"{self._key}.json.gz"
        self._json = ProgramJson(module.constants)

    def read(self) -> tuple[Program, Agreement] | None:
        """The stored translation, or None if there is none or it fails gzip's checksum."""
        with contextlib.suppress(*_DAMAGE):
            match json.loads(gzip.decompress(self._path.read_bytes()), object_hook=self._json.decoded):
                case [self._key, Program() as program, Agreement() as agreement]:
                    return program, agreement
        return None

    def write(self, program: Program, agreement: Agreement) -> None:
        """Store the translation atomically. If the cache folder is not writable, nothing happens."""
        with contextlib.suppress(OSError, TypeError):
            content = gzip.compress(json.dumps(self._json.encoded([self._key, program, agreement])).encode(), 6)
            if len(content) <= _MOST_BYTES:
                with files.atomic(self._path) as partial:
                    partial.write_bytes(content)

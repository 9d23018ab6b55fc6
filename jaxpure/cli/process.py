"""The entry point of the `jaxpure` program. It owns its process, so it may change process-wide settings."""

import gc
import os
from pathlib import Path

from jaxpure.activity import doing
from jaxpure.cli.main import compile_cache, main
from jaxpure.cli.silence import breaking_silences
from jaxpure.devices.program_folder import program_folder

_GARBAGE_THRESHOLDS = (2000, 10, 200)
"""Under Python's defaults, importing sets off full collections that find nothing and take most of a second."""


def run() -> None:
    """Run the command that the process was started with."""
    gc.set_threshold(*_GARBAGE_THRESHOLDS)
    # A command compiles dozens of small programs, and by default JAX caches only those that take a second.
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    cache = compile_cache()
    if cache and "://" not in cache:  # JAX's cache may also be off, or in a bucket.
        program_folder.open(Path(cache, "programs"))
    try:
        with breaking_silences(), doing("Importing the libraries and starting JAX"):
            main()
    finally:
        gc.freeze()  # The interpreter would walk all objects several times on its way out.

"""The precisions that a network can run in. This module does not import JAX, so the settings can import it."""

PRECISIONS = ("float32", "bfloat16", "float16")

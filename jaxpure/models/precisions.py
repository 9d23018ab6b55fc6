"""The formats that a network can run in. It imports no JAX, so that the settings can refer to it."""

PRECISIONS = ("float32", "bfloat16", "float16")

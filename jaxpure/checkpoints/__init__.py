"""Reading checkpoints of other libraries, storing model folders with Orbax, and the built-in model names."""

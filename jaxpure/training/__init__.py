"""One resumable Optax loop, and a loss for each kind of model."""

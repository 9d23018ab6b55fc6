"""Reading foreign checkpoints, the Orbax store and named models."""

"""Flax NNX networks, and the adapters that make them scores and classifiers."""

"""Flax NNX networks, and the adapters that turn them into score models and classifiers."""

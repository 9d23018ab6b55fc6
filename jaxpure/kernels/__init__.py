"""Tuned code paths, each beside its plain twin."""

"""Tuned code paths, each beside its plain version."""

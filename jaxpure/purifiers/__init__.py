"""Purifiers: callables `purify(keys, x)` with one key per image."""

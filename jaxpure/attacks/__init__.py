"""Attacks, the gradients that they follow, and the scoring of their results."""

"""Robust accuracy: settings, the attack loop, scoring, warnings and summaries."""

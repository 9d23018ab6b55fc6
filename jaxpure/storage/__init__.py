"""Atomic files, locks between processes, and the download cache."""

"""Purifying a user's own image files."""

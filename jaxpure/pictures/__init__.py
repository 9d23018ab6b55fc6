"""Purifying a user's own picture files."""

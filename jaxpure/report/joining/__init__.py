"""Joining the evaluations of several run folders. A single folder goes through the same code."""

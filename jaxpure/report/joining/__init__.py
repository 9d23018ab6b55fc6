"""Joining the evaluations of several run folders. One folder is a join of one."""

"""Turning a job's settings into its checked models, purifiers, attacks and data."""

"""The noise schedule, reproducible noise, the step rule, and the scans that run chains."""

"""The schedule, addressed noise, the step rule and scans over chains."""

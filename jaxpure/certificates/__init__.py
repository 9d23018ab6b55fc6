"""Certified L2 radii, by denoised smoothing."""

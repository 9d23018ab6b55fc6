"""The experiments, as pure functions of images and keys, and their statistics."""

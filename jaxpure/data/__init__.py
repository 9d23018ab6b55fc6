"""Labelled images from TFDS, archives, arrays and folders."""

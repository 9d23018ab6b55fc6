"""Rewriting an exported program, so that the CPU kernel computes the layers of transformers and ConvNeXts."""

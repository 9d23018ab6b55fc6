"""Rewriting an exported program, so that the CPU kernel takes the layers of transformers and ConvNeXts."""

"""Parity and speed against PyTorch, which is imported only when needed."""

"""PyTorch modules as JAX functions, and the reverse. Most files here import torch, so import them when needed."""

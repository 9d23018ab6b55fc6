"""ATen's operators in JAX, by kind. `table.py` joins them."""

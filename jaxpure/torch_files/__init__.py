"""Reading `torch.save` files as NumPy arrays and plain values. PyTorch is not needed, and no file can run code."""

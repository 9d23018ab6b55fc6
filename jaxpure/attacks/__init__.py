"""The attacks, one in each module, and the gradient modes that they use."""

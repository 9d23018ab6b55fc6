"""The CPU's kernels: C++ behind XLA's foreign function interface, and the calls into it."""

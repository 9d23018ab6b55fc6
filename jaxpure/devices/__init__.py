"""Starting JAX, device memory, sharding, and the hosts and launchers of a cluster."""

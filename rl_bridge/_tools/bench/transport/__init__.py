"""`rl-bridge bench transport`: tensors from one process to another, by each backend and each peer."""

"""`rl-bridge bench sync`: from row-sharded trainers to tensor-parallel generators."""

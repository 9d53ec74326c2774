"""`rl-bridge demo --ntp`: two tensor-parallel replicas train on, while one loses a rank and takes another."""

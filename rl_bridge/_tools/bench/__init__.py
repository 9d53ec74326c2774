"""Benchmarks. Each runs its peers in the same call, and states its targets as ratios to them."""

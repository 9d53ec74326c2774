"""`rl-bridge plan`: what a sync would move and how long it would take, from shapes alone."""

"""`rl-bridge demo`: a whole RL loop on one machine, with a death in the middle."""

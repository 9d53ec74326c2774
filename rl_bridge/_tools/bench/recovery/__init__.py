"""`rl-bridge bench recovery`: what the death or the freeze of a generator rank costs."""

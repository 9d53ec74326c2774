"""Looking into a running job from outside it."""

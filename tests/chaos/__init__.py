"""Random faults on real processes, with every applied byte verified. docs/testing.md describes it."""

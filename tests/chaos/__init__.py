"""Random faults on real processes, with every applied byte verified. docs/contributing.md describes it."""

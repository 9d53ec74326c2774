"""`rl-bridge trace`: from the dumps of a job's members to a verdict. Only `evidence` does any I/O."""

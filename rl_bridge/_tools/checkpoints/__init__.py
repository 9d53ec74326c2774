"""safetensors checkpoints at either end of a job."""

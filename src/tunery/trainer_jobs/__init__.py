"""Training files and fine-tuning jobs, from admission to the last checkpoint."""

"""A fine-tuning job, from its creation through the queue and its workloads to its end."""

"""Trainers: jobs that learn, a step at a time, from episodes that the tenant has played and scored."""

"""Dedicated deployments: an adapter merged into its base model, and served by replicas of its own."""

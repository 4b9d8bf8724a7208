"""Pools of engine replicas: one shared pool for each base model, and one for each deployment."""

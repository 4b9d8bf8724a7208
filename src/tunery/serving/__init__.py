"""Serving: answers inference requests for base models and for the models that tenants have trained.

An engine is a process that runs one base model. A pool is a set of replicas of an engine. Tenants' LoRA adapters share
their base model's pool, while a deployment has a dedicated pool that runs merged weights.

Start with `gateway/`, which handles a request, and `models.py`, which resolves the request's model name.
"""

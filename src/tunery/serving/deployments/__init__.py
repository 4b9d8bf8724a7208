"""Dedicated deployments: a model served by replicas (running engines) that one tenant has to itself.

An adapter is first merged into its base model's weights. Start at `service`. `reconciler` runs the merge and starts the
deployment's pool of replicas, and `metering` bills for their time.
"""

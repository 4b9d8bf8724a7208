"""Runs workloads as Kubernetes pods.

Start with `compute`, which calls the cluster. `manifests` builds what it creates, `statuses` interprets what it reads
back, and `config` holds the operator's settings.
"""

"""Sandbox pods. On a cluster, the code that a tenant tries runs in a pod of that tenant's, and never in the API's pods.

Only the sandboxes move there. The API still reads the rows, calls the judges and works out the reply, so the pod needs
no rights at all. `service` asks for the pod and connects to it, and `reconciler` starts and stops it.
"""

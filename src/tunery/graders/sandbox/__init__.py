"""The sandbox in which tenants' graders and environments run. Start with `process.Sandbox`.

In the parent process, `process` starts a worker and enforces its limits, `scratch` watches the worker's folder, and
`self_test` tests that confinement works on this machine. In the worker (`tunery.graders.worker`), `confine` gives up
access to files, the network and other processes, and then `loading` runs the tenant's code.

Graders and environments get their sandboxes from `local`. On a cluster the API gets its own from a pod instead:
`remote` is the API's side, `pod_server` the pod's, and `link` the connection between them.
"""

"""What every feature of the server builds on: settings, the database, blobs, background work and compute.

Start with `platform`, the value that gives a function all of these. `scope` keeps tenants' rows apart, `leases` runs
the reconcilers (background loops that each advance the rows of one table), and `attempts` tracks the runs of
workloads (the processes or pods that train, serve or evaluate), which `compute` starts and stops.
"""

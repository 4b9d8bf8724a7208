"""Where workloads run: as processes on this machine, or as pods on Kubernetes."""

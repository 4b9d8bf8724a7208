"""Wire types shared by the SDK, the control plane and the workloads."""

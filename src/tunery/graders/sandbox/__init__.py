"""The sandbox in which tenants' graders and environments run."""

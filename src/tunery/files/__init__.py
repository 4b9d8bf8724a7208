"""Uploaded files: the datasets that jobs, evaluations and audits read. Start at `service`."""

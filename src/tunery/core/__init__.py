"""What the whole control plane stands on: settings, storage, leases, attempts and compute."""

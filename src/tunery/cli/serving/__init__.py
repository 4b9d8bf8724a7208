"""The commands for serving a model: models, adapters, aliases, deployments, pools and stored traffic."""

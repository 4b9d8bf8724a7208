"""The routes for serving a model: inference, models, aliases, deployments and stored traffic."""

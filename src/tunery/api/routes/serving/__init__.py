"""The routes for serving a model: models, aliases, deployments and stored traffic."""

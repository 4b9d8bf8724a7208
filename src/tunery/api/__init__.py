"""The HTTP API: wiring, authentication and thin routes."""

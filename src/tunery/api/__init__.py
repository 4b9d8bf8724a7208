"""The HTTP API. Start at `app.py`, which wires everything together, and find each endpoint under `routes/`.

`server.py` runs the app. Every request passes the middleware in `guard.py`, which calls `authentication.py`, before it
reaches a route.
"""

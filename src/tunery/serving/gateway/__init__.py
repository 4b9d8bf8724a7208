"""The gateway, which checks an inference request, relays it to an engine, and bills it.

Follow a request through `service.py` (limits, and resolving the model's name), `exchange.py` (the request and its
answer) and `upstream.py` (reaching a replica of the engine). The other modules each do one step for these three.
"""

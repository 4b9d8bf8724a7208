"""Environments, in which a model uses tools over several turns.

An environment is a tenant's set of tools, with optional `reset` and `reward` hooks. It is Python source, an HTTP
service or an OpenEnv server. An episode is one conversation in it: the model calls tools and reads their results until
it gives a final answer or reaches a limit.

Start with `episodes.play`, the loop that plays one episode, and `player`, which plays many at once. `backends` opens an
environment, and `policies` supplies the model's turns outside training. `sandboxed` spreads a Python environment's
episodes over processes, each of which runs `worker`.
"""

# A tool's result is cut to this length. It is defined here so that a worker need not import the schemas.
MAX_RESULT_CHARACTERS = 16_000

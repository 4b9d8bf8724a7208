"""Environments, and the episodes that are played in them."""

MAX_RESULT_CHARACTERS = 16_000  # here, so that a worker need not import the schemas

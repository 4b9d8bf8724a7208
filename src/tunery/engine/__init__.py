"""The embedded inference engine, and the agent that sits beside an engine."""

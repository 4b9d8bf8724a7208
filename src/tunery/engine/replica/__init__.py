"""Running an engine, embedded or vLLM: sizing, starting, warming and stopping it, and loading its adapters."""

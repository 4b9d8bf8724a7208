"""The parts of a replica's agent (`tunery.engine.agent`), which runs either vLLM or the embedded engine.

In the order that the agent uses them: `sizing.py` fits the engine to its memory, `commands.py` builds its command line,
`warm_up.py` and `adapter_proof.py` check its answers, and `adapters.py` loads and unloads its adapters. A training job
that starts a vLLM of its own uses some of these too, and stops it with `processes.py`.
"""

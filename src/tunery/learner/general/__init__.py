"""The general path, for every model that the fast path does not cover. Start with `network.py`.

It runs transformers' own layers, and replaces only the parts in which one token sees another. `probe.py` checks that
this is exact for an architecture that Tunery does not list. `delta_net.py` and `segments.py` serve Qwen3.5's linear
attention.
"""

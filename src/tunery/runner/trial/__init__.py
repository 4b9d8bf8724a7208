"""The trial of a model that an operator is adding: a small random copy of it is trained, checked and served.

Start at `workload.py`. `shrinking.py` makes the copy, `steps.py` uses it as a job and a replica would, and
`vllm_check.py` asks vLLM about the architecture. The control plane's side is `catalog/trial.py`.
"""

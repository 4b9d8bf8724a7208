"""The audit, which tests a grader before a model is trained on it. Start with `run.audit`.

An audit samples rows from a dataset, works out a right answer to each (`right_answers`), and generates probes: answers
that should score worse than the right one (`probes`). A kind of probe that scores as well is a loophole, which training
would learn to exploit (`probe_findings`). The other checks use the answers that the user marked good or bad, repeated
scoring, and samples from the starting model (`checks`).
"""

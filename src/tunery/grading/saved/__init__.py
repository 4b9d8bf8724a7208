"""Graders as the server stores them.

`service` saves a grader by name, in versions, and `bundles` stores a grader's uploaded folder of code. `pinning` checks
a grader and fixes what it refers to, before a job or an evaluation stores its own copy.
"""

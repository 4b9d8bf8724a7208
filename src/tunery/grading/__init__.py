"""The server's side of graders, which score a model's answers. The code that scores is in `tunery.graders`.

Start with `grader_runs`, which runs a grader outside a job. `audits` and `environment_trials` build on it. `saved/`
stores graders, `judges/` sends the calls that they make, and `pods/` runs their code on a cluster.
"""

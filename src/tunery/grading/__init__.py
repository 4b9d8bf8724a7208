"""The server's side of graders, which score a model's answers. The graders themselves are in `tunery.graders`.

- `grader_runs` runs a grader outside a job. Start there. `audits` and `environment_trials` build on it.
- `saved_graders`, `bundles` (uploaded folders of code) and `endpoints` (outside services) store what a grader uses.
- `pinning` checks a grader and fixes what it refers to, before a job or an evaluation stores it.
- `judge_calls` sends the calls that graders, evaluations and environments make to models and outside services.
"""

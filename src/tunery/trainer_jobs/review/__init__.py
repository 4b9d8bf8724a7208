"""Reviewing a job for reward hacking, and correcting it.

Start with `rollouts`, which stores the answers that a job sampled. `alarms` warns when training looks wrong, by the
rules in `alarm_rules`, and `marks` keeps a reviewer's labels. To correct a job, `rescoring` tries a revised grader,
`revisions` gives that grader to the job, and `forks` starts a new job from an earlier checkpoint.
"""

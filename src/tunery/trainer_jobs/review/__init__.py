"""Reviewing a job for reward hacking: rollouts, marks, alarms, rescoring, revisions and forks."""

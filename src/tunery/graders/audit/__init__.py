"""Tests a grader before training does: on marked answers, on generated probes, and on the starting model."""

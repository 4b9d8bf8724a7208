"""Estimates of how long a job will take, and of what it will cost.

Start with `service`, or with `before_creation` for a job that does not exist yet. `cost_model` predicts the seconds of
one step on a typical machine, `calibration` records how real jobs compared with that prediction, and `forecast`
combines the two into the time that a job has left.
"""

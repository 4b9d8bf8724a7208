"""Continuous training: schedules that retrain an alias on its stored traffic, in cycles."""

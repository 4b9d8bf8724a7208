"""Workloads as pods."""

"""Runs searches: compiles the loop's parts, and schedules examples between their calls."""

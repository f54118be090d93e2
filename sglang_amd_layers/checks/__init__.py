"""Checking and timing routes on this machine, and the plan that keeps the results."""

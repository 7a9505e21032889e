"""Greedy policies, simulation and confidence intervals."""

"""The search for a better policy, which fits value functions and tests them by simulation."""

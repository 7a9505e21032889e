"""Searches for the most violated row over all states and actions."""

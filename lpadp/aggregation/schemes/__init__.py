"""The ways to group states."""

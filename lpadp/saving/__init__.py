"""Saved solutions: writing, reading, and telling whether a model is the one that was solved."""

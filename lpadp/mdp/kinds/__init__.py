"""The kinds of model: each is one way to state the dynamics."""

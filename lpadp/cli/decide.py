"""`lpadp decide`."""


def decide() -> None:
    """Give a saved solution's action in a state, with each action's value."""
    raise NotImplementedError

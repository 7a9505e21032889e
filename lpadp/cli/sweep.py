"""`lpadp sweep`."""


def sweep() -> None:
    """Vary numbers in an instance file, and solve at each point."""
    raise NotImplementedError

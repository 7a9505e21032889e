"""What a model is: protocols, criteria, storage, checks and the `Solution`."""

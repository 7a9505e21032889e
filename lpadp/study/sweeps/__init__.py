"""What-if studies over a grid of a model's numbers."""

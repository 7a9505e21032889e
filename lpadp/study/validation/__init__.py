"""An approximation beside the exact answer."""

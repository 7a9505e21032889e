"""Better policies from good ones: Bellman-error fits, rollout, lookahead and direct search."""

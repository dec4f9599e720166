"""What the positions say: the probability of a pair, and each node's likeliest new links."""

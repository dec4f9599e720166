"""How good the towers' lists are: ranking the catalogue, Recall@k, and the baselines beside it."""

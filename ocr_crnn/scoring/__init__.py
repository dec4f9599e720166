"""From the network's output to texts, and their error rates."""

"""What `recipe=tuned` adds: training on walked edges, and a fitted ranking of new links."""

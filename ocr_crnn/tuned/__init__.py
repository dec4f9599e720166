"""What `recipe=tuned` adds: a quicker network, a flat start, and rendered lines for small sets."""

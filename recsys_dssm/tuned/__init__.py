"""What `recipe=tuned` and sharding add: a loss, a faster bag and optimizer, a second stage, and sharded tables."""

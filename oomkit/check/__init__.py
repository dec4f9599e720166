"""`oomkit check`: what it takes to run someone else's script, unmodified, under the tracer."""

"""From a model's output to a score and a decision, and how well those agree with the labels."""

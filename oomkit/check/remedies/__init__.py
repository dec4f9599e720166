"""Changes that make a script fit: applying them from outside, and searching among them."""

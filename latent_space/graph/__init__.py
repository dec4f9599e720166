"""Algorithms on edge lists: merging and splitting, short walks, and the starting layout."""

# @package _global_
# The original program of case=NAME at its full size, planned: it takes none of the memory that it reports.
defaults:
  - override /size: source
  - override /bug: original

plan: true

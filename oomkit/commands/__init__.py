"""The part of each command that comes after its config is known to be sound, and needs torch."""

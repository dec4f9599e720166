"""From a command line to a checked config, and from a config to objects. Only this package knows Hydra."""

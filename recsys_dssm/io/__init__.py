"""From users' logs, or the generator, to the click matrix and its bags."""

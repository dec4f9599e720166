"""Generated clicks, with planted taste groups and a long tail of both users and items."""

import numpy as np

_LOYALTY = 0.85  # the share of a user's clicks that stay in their group
_ITEMS_PER_GROUP = 100


def generate_clicks(users: int, items: int, clicks: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the user and the item of each click.

    User u and item i share a taste when u and i are equal modulo `groups`.
    """
    rng = np.random.default_rng(seed)
    groups = max(items // _ITEMS_PER_GROUP, 2)
    activity = rng.lognormal(sigma=1.0, size=users)
    counts = 1 + rng.multinomial(max(clicks - users, 0), activity / activity.sum())
    user = np.repeat(np.arange(users, dtype=np.int32), counts)
    loyal = rng.random(len(user), dtype=np.float32) < _LOYALTY
    skewed = rng.random(len(user), dtype=np.float32) ** 3  # low numbers are popular
    in_group = (skewed * (items // groups)).astype(np.int32) * groups + user % groups
    anywhere = (skewed * items).astype(np.int32)
    return user, np.minimum(np.where(loyal, in_group, anywhere), items - 1)

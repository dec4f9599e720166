"""A generated graph: overlapping clusters of points, each tied to others nearby."""

import numpy as np

_NODES_PER_CLUSTER = 500


def generate_pairs(nodes: int, degree: int, seed: int) -> np.ndarray:
    """Return [2, pairs], with some self-loops and repeats. An edge's chance falls off exponentially with distance."""
    from scipy.spatial import KDTree

    rng = np.random.default_rng(seed)
    centres = rng.normal(scale=0.15 * nodes**0.5, size=(max(nodes // _NODES_PER_CLUSTER, 4), 2))
    positions = rng.choice(centres, nodes) + rng.normal(scale=4, size=(nodes, 2))
    sources = rng.integers(nodes, size=nodes * degree // 2)
    angles = rng.uniform(0, 2 * np.pi, len(sources))
    lengths = rng.gamma(2, size=len(sources))
    aims = positions[sources] + lengths[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    _, targets = KDTree(positions).query(aims)  # the node nearest to each aim
    return np.stack([sources, targets])

"""A latent distance model of a graph. README.md says what to read.

Names are imported on first use, so that `import latent_space.fix` loads torch alone.
"""

from typing import TYPE_CHECKING

__all__ = [
    "Bernoulli",
    "CompiledBernoulli",
    "Graph",
    "GraphLoss",
    "LatentSpace",
    "LinkPredictor",
    "RerankingLinkPredictor",
    "Sample",
    "WalkingGraph",
]

if TYPE_CHECKING:
    from latent_space.data import Graph
    from latent_space.fix import Bernoulli, Sample
    from latent_space.kernels.compiled import CompiledBernoulli
    from latent_space.model import GraphLoss, LatentSpace
    from latent_space.task import LinkPredictor
    from latent_space.tuned.data import WalkingGraph
    from latent_space.tuned.task import RerankingLinkPredictor
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from oomkit.support.lazy import import_listed

        return import_listed(__name__, name)

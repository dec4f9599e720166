"""The graph's task with the tuned ranking of a node's next links, which each validation fits anew."""

from typing import Any

from latent_space.graph.known import KnownEdges
from latent_space.io.assets import Assets
from latent_space.scoring.links import HeldOutLinks, K, best_of, recall_scores
from latent_space.task import LinkPredictor
from latent_space.tuned.scorer import LinkScorer, RerankingFinder


class RerankingLinkPredictor(LinkPredictor):
    """Trains as `LinkPredictor` does, and orders new links by walks and the space together. `task.rerank` selects it.

    Args:
        assets: those of the datamodule.
        **settings: those of `LinkPredictor`.
    """

    def __init__(self, assets: Assets, **settings: Any) -> None:
        super().__init__(assets, **settings)
        self.scorer = LinkScorer()

    def score_lists(self, held_out: HeldOutLinks, known: KnownEdges) -> dict[str, float]:
        finder = RerankingFinder(self.model, known, self.scorer)
        if not (self.is_fitting and len(held_out.nodes)):
            return recall_scores(finder, held_out)
        candidates = finder.candidates(held_out.nodes, K)
        targets = candidates.ends.targets
        scores = self.scorer.fit(candidates, held_out.hits(targets))
        return recall_scores(finder, held_out, best_of(scores, targets, K)[1])

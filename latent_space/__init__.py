"""A latent distance model of a graph."""

from latent_space.data import Graph
from latent_space.fix import Bernoulli, Sample
from latent_space.kernels import CompiledBernoulli
from latent_space.model import GraphLoss, LatentSpace
from latent_space.task import LinkPredictor

__all__ = ["Bernoulli", "CompiledBernoulli", "Graph", "GraphLoss", "LatentSpace", "LinkPredictor", "Sample"]

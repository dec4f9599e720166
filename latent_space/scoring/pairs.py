"""What the model says of given pairs [2, batch] of nodes. One with an unknown node, -1, counts as a random pair."""

from torch import Tensor

from latent_space.model import LatentSpace


def probabilities(model: LatentSpace, pairs: Tensor, density: float) -> Tensor:
    """Return each pair's chance of an edge, in float64, where that of a far pair does not round to 0."""
    known = model(pairs.clamp(min=0)).cpu().double().sigmoid()
    return known.where((pairs >= 0).all(dim=0).cpu(), density)


def distances(model: LatentSpace, pairs: Tensor) -> Tensor:
    first, second = model.positions[pairs.clamp(min=0)]  # [batch, dim] each
    typical = (2 * model.positions.var(dim=0).sum()).sqrt()  # the root mean square distance of all pairs
    return (first - second).norm(dim=1).where((pairs >= 0).all(dim=0), typical)

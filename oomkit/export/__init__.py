"""Taking a model away: a `torch.export` program, and a script that runs it without our packages."""

from oomkit.export.program import Portable, Trial, refuse_flagged

__all__ = ["Portable", "Trial", "refuse_flagged"]

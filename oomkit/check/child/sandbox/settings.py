"""Which layers of the sandbox a plan gets. The parent process decides, and sends it as JSON."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    """The layers to set up, and the folders that they treat specially."""

    overlays: list[str]  # the folders to cover, if the kernel allows it
    download_caches: list[str]  # what is downloaded into these outlives the plan
    other_caches: list[str]
    barrier: bool  # whether there is Landlock
    hold_network: bool
    hold_processes: bool

"""`expandable_segments`: an option of CUDA's allocator, against fragmentation."""

import os

from oomkit.check.child.changes.change import Change
from oomkit.memory.records.sites import Site
from oomkit.support.patches import Patches

_VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"
_OPTION = "expandable_segments:True"


class ExpandableSegments(Change):
    """Has the allocator map pages into one growing segment, so that free memory is not cut into pieces."""

    def install(self, patches: Patches) -> None:
        before = os.environ.get(_VARIABLE, "")
        if _OPTION in before:
            return
        setting = f"{before},{_OPTION}" if before else _OPTION
        self.edit_at[Site("", 0)] = f"start the script with `{_VARIABLE}={setting}` in its environment"
        if self.applied:
            os.environ[_VARIABLE] = setting  # for good, as the verdict is worked out after the patches have ended

"""Lightning's Trainer on the device."""

from pytorch_lightning import Trainer
from pytorch_lightning.accelerators import CPUAccelerator
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.strategies import SingleDeviceStrategy

from standin.storage import NAME, device


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        """The CPU's own would refuse any other device."""


def prefer_standin():
    initialise = Trainer.__init__

    def on_standin(self, **options):
        if options.get("accelerator", "auto") in ("auto", NAME):
            options |= {"accelerator": _Accelerator(), "strategy": SingleDeviceStrategy(device())}
            if str(options.get("precision")).endswith("mixed"):  # Lightning would autocast for the CPU
                options["plugins"] = [*options.get("plugins", []), MixedPrecision(options.pop("precision"), NAME)]
        initialise(self, **options)

    Trainer.__init__ = on_standin

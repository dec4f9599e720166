"""The half of a datamodule that Lightning calls: a loader for each split."""

from typing import Any

from pytorch_lightning import LightningDataModule

from oomkit.data.batching import Loader, Samples


class SplitLoaders(LightningDataModule):
    """Serves the batches of `splits`. `DataModule` extends it with the reading, and documents the arguments."""

    def __init__(
        self, batch_size: int, val_batch_size: int | None, workers: int, seed: int, usual_length: int | None
    ) -> None:
        super().__init__()
        self.batch_size = batch_size
        self.val_batch_size = val_batch_size
        self.workers = workers
        self.seed = seed
        self.usual_length = usual_length
        self.splits: dict[str, Samples] = {}
        self.training_split = "train"  # or "refit"
        self._loaders: list[Loader] = []

    def train_dataloader(self) -> Loader:
        loader = self._loader(self.training_split, self.batch_size)
        loader.position = self._position
        return loader

    def val_dataloader(self) -> Any:
        return self._held_out_loader("val")

    def test_dataloader(self) -> Any:
        return self._held_out_loader("test")

    def predict_dataloader(self) -> Any:
        return self._held_out_loader("test" if "test" in self.splits else "val")

    def _held_out_loader(self, split: str) -> Loader | list[Loader]:
        """Return no loaders for a split that the data lacks, which Lightning then skips."""
        if split not in self.splits:
            return []
        return self._loader(split, self.val_batch_size or self.batch_size)

    def _loader(self, split: str, batch_size: int) -> Loader:
        samples = self.splits[split]
        loader = Loader(
            samples,
            batch_size=1 if samples.are_batches else batch_size,
            seed=self.seed,
            rank=self.trainer.global_rank if self.trainer else 0,
            world_size=self.trainer.world_size if self.trainer else 1,
            workers=self.workers,
            usual_length=self.usual_length,
        )
        self._loaders.append(loader)
        return loader

    def teardown(self, stage: str) -> None:
        """End the workers now. Left to the garbage collector, each spawned one would hold it up for five seconds."""
        while self._loaders:
            self._loaders.pop().end_workers()

    def _position(self) -> tuple[int, int]:
        """Return the epoch, and how many of its batches are done."""
        if self.trainer is None:
            return 0, 0
        # Lightning does not document this counter. training/internals.py lies above this layer, but its tests cover it.
        return self.trainer.current_epoch, self.trainer.fit_loop.epoch_loop.batch_progress.current.completed

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from oomkit.data import Samples, split_indices
from oomkit.data.batching import Loader, shuffled


class Numbers(Samples):
    def __init__(self, count, lengths=None):
        self.count, self.lengths = count, lengths

    def __len__(self):
        return self.count

    def collate(self, indices, rng):
        return indices.tolist(), rng.random()


@given(st.integers(1, 300), st.integers(1, 40), st.integers(1, 3), st.booleans())
def test_processes_take_equally_many_steps_and_cover_every_sample(count, batch_size, world, by_length):
    samples = Numbers(count, np.arange(count) % 7 + 1 if by_length else None)
    shares = [list(Loader(samples, batch_size, 0, lambda: (0, 0), rank, world)) for rank in range(world)]
    assert len({len(share) for share in shares}) == 1
    in_turn = [indices for turn in zip(*shares, strict=True) for indices, _ in turn]
    assert sorted(index for batch in in_turn[: -(-count // batch_size)] for index in batch) == list(range(count))


def test_a_loader_resumes_mid_epoch_and_shuffles_each_epoch_anew():
    def batches(epoch, done, workers=0):
        return [tuple(batch) for batch in Loader(Numbers(50), 8, 3, lambda: (epoch, done), workers=workers)]

    assert batches(2, 3) == batches(2, 0)[3:] == batches(2, 3, workers=1)
    assert batches(2, 0) != batches(1, 0)


def test_batches_by_length_waste_little_padding_and_start_with_the_costliest():
    lengths = np.random.default_rng(0).integers(1, 100, 2000)
    costs = [len(batch) * lengths[batch].max() for batch in shuffled(2000, 32, lengths, np.random.default_rng(1))]
    assert sum(costs) < 1.1 * lengths.sum()
    assert costs[:2] == sorted(costs)[-2:]


@given(st.integers(2, 200), st.floats(0.001, 0.999))
def test_a_split_leaves_neither_side_empty_and_loses_nothing(count, fraction):
    train, val = split_indices(count, fraction, seed=0)
    assert len(train) and len(val)
    assert sorted([*train, *val]) == list(range(count))

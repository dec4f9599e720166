"""The changes of `--with`, each applied to a running script from outside.

To add one, subclass `Change` (change.py) in a file here, and register it in `CHANGES` (oomkit/check/catalog.py).
`--with`, `--fix` and `--help` then know it. `Offload`, in forward.py, is a short example.

apply.py                                installs a job's changes, and reports on them
blocks.py                               what `checkpointing` wraps
replay.py, state.py, slots.py           running a module a second time without the program noticing
rehearsal.py, recorder.py, samples.py   showing that `micro_batches` would be exact
cut_graphs.py                           the guard of `no_grad` in a real run
"""

"""The changes of `--with`, each applied to a running script from outside.

To add one, subclass `Change` (change.py) in a file here, and register it in `CHANGES` (oomkit/check/catalog.py).
`--with`, `--fix` and `--help` then know it. If it excludes another change, say so in `_candidates` (search.py).

    class Mine(Change):
        def install(self, patches):
            around_models(patches, self._call)

        @passes_through  # so that a report blames the script's line, and not this one
        def _call(self, call, model, /, *args, **kwargs):
            self.edit_at[self.script.here()] = "what the user should write at this line"
            if not self.applied:
                return call(model, *args, **kwargs)
            ...  # the same call, in less memory

apply.py                                installs a job's changes, and reports on them
blocks.py                               what `checkpointing` wraps
replay.py, state.py, slots.py           running a module a second time without the program noticing
rehearsal.py, recorder.py, samples.py   showing that `micro_batches` would be exact
cut_graphs.py                           the guard of `no_grad` in a real run
"""

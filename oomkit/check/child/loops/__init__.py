"""Cutting a script's loops short, and projecting what the rest of them would do to memory.

rewrite.py, limits.py    compile the script with a hook in each loop and condition; importer.py does so for its modules
hooks.py, conditions.py  what those hooks do; no_hooks.py stands in for them in another process
truncation.py, state.py  follow each running loop
stopping.py, steady.py   decide where it ends; optimizers.py tells whether each optimizer has stepped
later_batches.py         runs the larger batches after a cut, with batches.py and probes.py
leaks.py                 repeats and projects what is kept only now and then
unfollowed.py            notices a long loop that has no hook
"""

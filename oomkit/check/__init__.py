"""`oomkit check`: plan the GPU memory of somebody else's script.

A plan is a dry run on a pretended GPU: the script runs, with large tensors that take no memory and loops cut short.
A change is one way to save memory, such as checkpointing, and a remedy is a set of changes with which the script fits.
The first plan also makes a survey: what is held at each moment, and where each change could go.

These modules run in the parent process, and `child/` runs beside the script.

job.py, outcome.py                what is sent to a plan's process, and what comes back
process.py, environment.py        starting that process in its sandbox, and ending it
trial.py                          one job, planned as often as it takes to get a verdict
catalog.py                        the changes of `--with`. Register a new one there.
child/changes/                    their implementations. Its docstring says how to write one.
search.py, largest.py, ranks.py   `--fix`, `--largest` and `--nproc auto`
summary.py, page.py               what a search found, as text, JSON and HTML
"""

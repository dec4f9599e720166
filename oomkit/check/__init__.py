"""`oomkit check`: plan the GPU memory of somebody else's script.

These modules run in the parent process, and `child/` runs beside the script.

job.py, outcome.py                what is sent to a plan's process, and what comes back
process.py, environment.py        starting that process in its sandbox, and ending it
trial.py                          one job, planned as often as it takes to get a verdict
catalog.py                        the changes of `--with`. Register a new one there.
search.py, largest.py, ranks.py   `--fix`, `--largest` and `--nproc auto`
summary.py, page.py               what a search found, as text, JSON and HTML
"""

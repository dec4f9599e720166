"""Changes that make a script fit: applying them from outside, and searching among them.

catalog.py    the changes by name, and what each costs
apply.py      in the script's process, applies them; each is a small class in one of the files that it imports
trial.py      plans a job in a process of its own, for the two searches: search.py and largest.py
summary.py    puts what they found into words and JSON
"""

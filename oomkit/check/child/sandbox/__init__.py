"""Running a plan so that it has no side effects. `oomkit.check.child.main` sets these layers up, as settings.py says.

overlay.py    where Linux allows it, catches every write to the script's own folders
redirect.py   catches Python's writes to any other place, on any system; libraries.py adds common native writers
landlock.py   refuses the writes that get past both
hub.py        lets the true bytes of a download into the Hub's and torch.hub's caches
network.py    lets Python download, and holds back its other traffic
seccomp.py    asks guards.py about the connections of native code and child processes, and their changes to a cache
spawning.py   where those two barriers are missing, starts no child process
"""

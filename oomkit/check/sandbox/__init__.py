"""Running a plan so that it changes no file of the user's. There are three layers, and `process.call` sets them up.

overlay.py    where Linux allows it, catches every write to the script's own folders
redirect.py   catches Python's writes to any other place, on any system; libraries.py adds common native writers
landlock.py   refuses what gets past both
"""

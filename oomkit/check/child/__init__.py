"""What runs beside the user's script, in its process.

`main.py` enters the sandbox, `run.py` puts the parts together and starts the script, and `verdict.py` judges the run.
"""

run: null       # a run's folder
input: null     # what to predict for; see the case's page
output: null    # a .csv, .jsonl or .parquet file
export: null    # vectors: write the learned vectors instead of scores
columns: null   # names or 0-based positions of the input's columns
encoding: null  # for text that is neither UTF-8 nor marked by a BOM
header: null    # whether the input has one; worked out if unset
k: null         # recommendations a user (20 if unset)
device: cpu     # or cuda, cuda:1, mps

help: |
  Settings are key=value:
    run=DIR  input=PATH  output=FILE.csv|.jsonl|.parquet
    export=vectors  k=20  columns=[a,b]  encoding=NAME  header=true|false  device=cpu

paths: {run: true, input: true, output: true}

limits:
  export: [null, vectors]
  columns: list or null
  encoding: str or null
  header: bool or null
  k: int [1, inf) or null

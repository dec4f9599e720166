run: null        # a run's folder
input: null      # labelled data, in any form that the case trains on
output: null     # a .json file for the scores and counts
columns: null    # names or 0-based positions. This and the next five are the run's own if unset
encoding: null   # for text that is neither UTF-8 nor marked by a BOM
header: null     # whether the input has one
skip_bad: null   # true: go on without the rows or images that cannot be read
layout: null     # the name of a case's own format
sanity_checks: null  # false: read data that is unlikely to be meant
labels: null     # ocr_crnn: the label file, if the input does not have one
negatives: null  # latent_space: pairs that are no edges; unset, they are the input's rows marked 0, or are drawn
prevent_leaks: true  # leave out the samples that the run was trained on
device: cpu      # or cuda, cuda:1, mps

help: |
  Settings are key=value:
    run=DIR  input=PATH  output=FILE.json
    columns=[a,b]  encoding=NAME  header=true|false  layout=NAME  skip_bad=true  sanity_checks=false
    prevent_leaks=false  device=cpu
    ocr_crnn: labels=FILE      latent_space: negatives=FILE

needs: {run: runs/my-run, input: test.csv}
paths: {run: true, input: true, output: true, labels: true, negatives: true}

limits:
  columns: list or null
  encoding: str or null
  header: bool or null
  skip_bad: bool or null
  layout: str or null
  sanity_checks: bool or null

run: null        # a run's folder
output: null     # a new or empty folder

help: |
  Settings are key=value:
    run=DIR  output=FOLDER
  For ocr_crnn, siamese_lstm and cluster_lstm. The folder gets a torch.export program and a script that runs it.

needs: {run: runs/my-run, output: exported}
paths: {run: true, output: true}

limits: {}

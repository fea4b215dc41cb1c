# Rounds that `select` wrote and a person filled in, to a gated checkpoint: see docs/few-labels.md.
# If it exits with 3, label another round: uqtool select intents --data pool.csv --out round3.csv
steps:
  - fit-head:
      model: sentence-transformers/all-MiniLM-L6-v2
      data: [round1.csv, round2.csv]
      unlabelled: pool.csv
      classes: classes.txt
      require: accuracy>=0.7
      out: intents
      overwrite: true

# The chance that an extracted answer is right, and abstention at 10% errors.
steps:
  - fit-head:
      model: distilbert/distilbert-base-cased-distilled-squad
      data: xquad
      target-error: 0.1
      out: xquad-spans

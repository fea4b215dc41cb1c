# The chance that an answer from a passage is right, and abstention at 15% errors.
steps:
  - fit-head:
      model: google/flan-t5-small
      data: xquad
      max-new-tokens: 16
      target-error: 0.15
      out: xquad-answers

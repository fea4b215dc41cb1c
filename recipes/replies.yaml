# An API's answers, with no model. `python -m benchmarks.replies` writes such a file from a local one.
steps:
  - fit-head:
      data: replies
      logprobs-column: logprobs
      target-error: 0.4
      out: replies-answers

# Which of a retriever's passages to keep, so as to have 90% of the relevant ones.
steps:
  - fit-head:
      model: cross-encoder/ms-marco-MiniLM-L6-v2
      data: cranfield
      out: cranfield-ranking

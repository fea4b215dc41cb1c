# Any number of 28 emotions for each comment.
steps:
  - fit-head:
      model: sentence-transformers/all-MiniLM-L6-v2
      data: go_emotions
      out: emotions

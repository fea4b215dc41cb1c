# Which of Whisper's words to trust, with at most 10% of them wrong.
steps:
  - fit-head:
      model: openai/whisper-tiny
      data: speechocean
      target-error: 0.1
      out: speechocean-words

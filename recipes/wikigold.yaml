# A tagger of news meets Wikipedia. The data needs the columns `tokens` and `ner_tags`.
steps:
  - fit-head:
      model: dslim/bert-base-NER
      data: wikigold
      target-error: 0.1
      out: wikigold-entities

# Facts from memory. The data needs the columns `inputs` and `targets`, as in BIG-bench's qa_wikidata.
steps:
  - fit-head:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      data: qa_wikidata
      prompt: "Oslo is located in Norway\nThe language of Hamlet is English\n{inputs}"
      max-new-tokens: 8
      target-error: 0.2
      out: wikidata-answers

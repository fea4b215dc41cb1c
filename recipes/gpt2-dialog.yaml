# NVIB for a causal language model, scored by perplexity.
steps:
  - nvib-regularise:
      model: distilbert/distilgpt2
      data: dialogsum
      input-column: dialogue
      no-quantised: true
      out: gpt2-dialog

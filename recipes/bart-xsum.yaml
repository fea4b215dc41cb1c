# The NVIB paper's own case, sized for a CPU. On a GPU, keep only the first three keys and `out`.
steps:
  - nvib-regularise:
      model: facebook/bart-large-cnn
      prior-data: cnn_dailymail
      data: xsum
      max-rows: 32
      num-beams: 1
      max-new-tokens: 48
      no-quantised: true
      out: bart-xsum

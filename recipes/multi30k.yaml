# NVIB for translation, English to German.
steps:
  - nvib-regularise:
      model: google-t5/t5-small
      data: multi30k
      num-beams: 1
      no-quantised: true
      out: t5-german

# NVIB for a summariser of news that now reads dialogues.
steps:
  - nvib-regularise:
      model: google-t5/t5-small
      prior-data: cnn_dailymail
      data: dialogsum
      no-quantised: true
      out: t5-dialog

# NVIB for a classifier of film reviews that now reads tweets.
# The model has two classes, so the data must be TweetEval without its neutral rows.
steps:
  - nvib-regularise:
      model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
      prior-data: sst2
      data: tweeteval
      no-quantised: true
      out: tweets

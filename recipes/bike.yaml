# A year of weekly updates on UCI's hourly Bike Sharing table. docs/updates.md makes the two files.
steps:
  - fit-head:
      data: bike-2011.csv
      label-column: cnt
      time-column: dteday
      out: bike
  - update:
      checkpoint: bike
      data: bike-2012.csv
      batch-rows: 168
      require: coverage>=0.87
      out: bike-2013

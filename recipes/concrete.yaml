# Regression on a plain table: UCI's Concrete Compressive Strength, saved as concrete.csv.
steps:
  - fit-head:
      data: concrete.csv
      label-column: strength
      out: concrete

"""What cells mean: missing values, numbers, dates and names, however they are spelled."""

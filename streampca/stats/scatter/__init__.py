"""The mean and scatter matrix, with missing values, windows and decay."""

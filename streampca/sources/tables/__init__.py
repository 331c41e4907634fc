"""Sources with fields of several types: Parquet and Arrow files, and in-memory data frames."""

"""Tables of measurements: DataFrames, delimited text files and xlsx workbooks."""

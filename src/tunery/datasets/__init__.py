"""Reads and checks the rows of a dataset. Start with `rows.read_rows`.

Each format has a reader (`json_files`, `csv_files`, `parquet`) that yields raw records, and `rows` turns those into
checked rows. `conversations` has the extra rules for supervised jobs, `store` keeps checked rows on disk for a job to
draw from, and `export` writes CSV for downloads.
"""

"""Read and write tables: CSV, other delimited text and xlsx."""

from bayes_cardio.tables.columns import category_columns, label_columns, numbers, numeric_columns
from bayes_cardio.tables.files import read, write

__all__ = ["category_columns", "label_columns", "numbers", "numeric_columns", "read", "write"]

"""Files: atomic writes, output directories, stored results and their migrations."""

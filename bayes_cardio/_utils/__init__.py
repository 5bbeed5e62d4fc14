"""Arrays, random streams, threads and LAPACK, for every layer."""

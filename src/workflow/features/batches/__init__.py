"""One task for each row of a file, run under limits that bind every process."""

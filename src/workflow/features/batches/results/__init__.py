"""What became of each row, and the file that says so."""

"""What every package uses: codes, errors, clocks, text and threads."""

"""One module for each page that only reads."""

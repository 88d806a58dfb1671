"""The words, errors, text and time that every package uses."""

"""The rules that `calls.py` turns to for approvals, long waits, undos and a restored log."""

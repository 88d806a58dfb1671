"""The public classes: `Operator`, the engines and the ledgers."""

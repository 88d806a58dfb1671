"""`Ledger` and `AsyncLedger`: tools that another program calls directly, with no model of ours."""

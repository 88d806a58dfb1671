"""Tools that an MCP server defines and runs, called through the ledger."""

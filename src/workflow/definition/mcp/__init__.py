"""Tools of an MCP server that this process connects to, through the `mcp` package."""

"""Everything that knows the Responses API's wire format."""

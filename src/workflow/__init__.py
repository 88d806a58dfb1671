"""A durable runner for OpenAI Responses API tool loops."""

"""The Responses API, through the OpenAI SDK."""

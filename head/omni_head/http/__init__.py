"""The OpenAI-compatible HTTP API, and the routes for operators."""

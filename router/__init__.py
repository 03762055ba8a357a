"""The HTTP APIs, text in and out, placement, and the life of each request."""

"""Keeps a request, or a batch of them, from ending the server."""

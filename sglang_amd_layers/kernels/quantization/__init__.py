"""The weight formats: how each is laid out, and how a kernel decodes it."""

"""Whether SGLang computes a config as transformers does, found out on a seeded miniature of it."""

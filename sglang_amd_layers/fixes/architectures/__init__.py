"""Mends the architectures that SGLang 1.0.1 does not compute as transformers does. The sweep found each fault."""

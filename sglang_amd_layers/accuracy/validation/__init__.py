"""Judges a model served through the plugin against stock SGLang and transformers."""

"""Parsing and printing. Commands import torch inside their bodies, so that --help answers at once."""

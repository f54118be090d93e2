"""Attention, the steps before it, and linear attention."""

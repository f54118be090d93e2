"""The penalties and the draw that turn a step's logits into tokens."""

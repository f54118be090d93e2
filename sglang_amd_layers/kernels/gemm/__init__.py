"""x @ weight.T for a weight in any format."""

"""Linear layers with unquantized weights, and what every op that multiplies by a weight shares."""

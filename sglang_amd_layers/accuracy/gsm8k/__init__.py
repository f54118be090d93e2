"""The GSM8K gate."""

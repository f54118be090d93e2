"""GSM8K, log-probability parity, and the verdict on a model served through the plugin."""

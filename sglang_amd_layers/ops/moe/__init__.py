"""The router and the experts of a mixture-of-experts layer."""

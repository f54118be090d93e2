"""A model as plain data: its config, its sizes and the calls that it makes."""

"""The GPU, its libraries and the installed software."""

"""How an op picks a route for a call, and what it says of itself to be checked and timed."""

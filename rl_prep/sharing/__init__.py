"""`push`, and the card of a Hub data set."""

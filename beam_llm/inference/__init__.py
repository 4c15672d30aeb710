"""The steps between a row and its answer: encode, shuffle, deduplicate, checkpoint and send."""

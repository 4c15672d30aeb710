"""Only what a running stream of release 0.1 may have pickled in its state, so that it can be updated."""

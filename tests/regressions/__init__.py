"""Faults that an earlier version had. These tests import public names only, so they run on it too."""

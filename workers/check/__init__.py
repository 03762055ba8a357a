"""Checking a bare GPU machine, with no Ray, no network and no weights."""

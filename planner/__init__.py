"""The cluster in memory: the real decisions, on a virtual clock."""

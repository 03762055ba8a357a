"""Every decision that a worker makes, as plain objects: no tensor, socket or clock."""

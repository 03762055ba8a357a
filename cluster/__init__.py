"""Config, the controller, and the Ray actors that it supervises."""

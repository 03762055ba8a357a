"""A worker: one engine, one model, and the gRPC service in front of them."""

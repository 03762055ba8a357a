"""The operations that the model is written in, for each device."""

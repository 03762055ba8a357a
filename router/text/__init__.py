"""Text into token ids, and token ids back into text."""

"""A model's files: its config, tokenizer and processor, before any weights load."""

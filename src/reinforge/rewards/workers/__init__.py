"""Where reward functions run: in processes that can be killed, or in threads."""

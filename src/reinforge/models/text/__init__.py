"""Between chats and token ids."""

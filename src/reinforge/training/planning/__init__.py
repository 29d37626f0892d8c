"""What is settled, or refused, before any weights load."""

"""Each built-in part of the objective as a plain loop over tokens. See registry.py."""

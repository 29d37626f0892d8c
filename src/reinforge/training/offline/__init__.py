"""Training on fixed replies: those in the data, or some that are collected once."""

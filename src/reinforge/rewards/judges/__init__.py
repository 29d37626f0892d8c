"""Judges: rewards from a language model that reads the reply, locally or on a server.

To add one, write a module here that gives the class its reward's name and lists that in `__all__`.
"""

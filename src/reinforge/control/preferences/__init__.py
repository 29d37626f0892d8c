"""A reward learned from comparisons of segments, which replaces the environment's."""

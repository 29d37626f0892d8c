"""Learning from replayed transitions, online and offline. Each method is a recipe of parts."""

"""What a run's metrics say of its health."""

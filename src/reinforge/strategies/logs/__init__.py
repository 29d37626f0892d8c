"""Groups as metrics, and as the rows that a run folder keeps."""

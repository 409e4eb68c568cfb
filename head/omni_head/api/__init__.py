"""The head as a library. Batch jobs use it too."""

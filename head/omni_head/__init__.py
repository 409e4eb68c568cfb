"""The head: takes requests, and sees each one through the stages of a pipeline."""

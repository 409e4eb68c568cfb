"""The commands as users run them: real processes, sockets and models."""

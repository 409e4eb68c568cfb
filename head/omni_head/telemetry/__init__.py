"""Where the story of each request goes: counts, recent history, logs, a summary and traces."""

"""Models that are served as several stages. Each is a plug-in, which docs/adding-a-model.md describes."""

"""Who the callers are: their keys, their limits and what they have used."""

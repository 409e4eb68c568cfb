"""Jobs that outlive their head."""

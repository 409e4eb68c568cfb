"""What must outlive a request or a head: in memory, in SQLite, or in Valkey or Redis."""

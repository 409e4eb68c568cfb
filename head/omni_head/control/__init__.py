"""Control of a whole fleet: one list of orders, which Python, HTTP and the CLI all give."""

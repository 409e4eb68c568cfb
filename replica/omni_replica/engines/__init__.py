"""The built-in stages. Each imports its model library only when it loads, so checking one is quick."""

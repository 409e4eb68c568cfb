"""The head's decisions. Events and the time go in, actions come out: no socket, clock or thread."""

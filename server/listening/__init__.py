"""The socket and its connections, and how many of them the process takes on."""

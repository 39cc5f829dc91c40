"""What the client tests share: the node under test, the clients, and readers of files and traces."""

"""A host starts the ranks and tells the supervisor of them. Each has a folder here."""

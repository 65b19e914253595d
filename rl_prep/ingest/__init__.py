"""`fetch`: from a reader's rows to a store."""

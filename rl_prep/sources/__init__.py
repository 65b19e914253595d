"""Where episodes come from: the Hub or a folder, and one reader a format."""

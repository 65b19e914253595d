"""Reading a store: step columns, and frames in whatever form they were kept."""

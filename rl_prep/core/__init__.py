"""What every layer shares: episodes, streams, plans, draws, options, errors and messages."""

"""Addresses, and the services behind them: the Hub, buckets and web servers."""

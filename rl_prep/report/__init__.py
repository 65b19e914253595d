"""`inspect` and `preview`: statistics, findings and pictures."""

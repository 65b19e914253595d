"""Adding episodes to a store while others read it: `Writer`, and `Record` for Gymnasium."""

"""Where episodes come from, and what their parts mean. docs/architecture.md follows the data through it."""

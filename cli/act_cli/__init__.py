"""The `act` command."""

"""Files, the console, signals, journals and ranks: what any long command needs."""

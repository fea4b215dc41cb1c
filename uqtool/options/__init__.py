"""Every option, declared and checked once. Imports nothing heavy, so `--help` answers at once."""

"""`python -m act_cli`, for launchers that take a module."""

from act_cli.main import main

main()

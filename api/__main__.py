"""`python -m quantmill`."""

from quantmill.cli.main import main

main()

"""`python -m sbi_cfmtr`, which is how torchrun starts the command."""

from .cli import main

main()

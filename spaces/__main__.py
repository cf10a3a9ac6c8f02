"""`python -m spaces` is the `spaces` command."""

from spaces.cli import main

if __name__ == "__main__":
    main()

"""`python -m jaxbeam`, and the `jaxbeam` command."""

import sys


def main() -> None:
    """Runs the command, or says which extra it needs."""
    try:
        from jaxbeam.text import command

        command.main()
    except ModuleNotFoundError as error:
        sys.exit(f'jaxbeam: {error.name} is missing; install jaxbeam with its extra "models".')


if __name__ == "__main__":
    main()

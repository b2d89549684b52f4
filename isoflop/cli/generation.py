"""Commands that write text."""

from isoflop.cli.parser import Commands


def register(commands: Commands) -> None:
    pass

"""The `twinpool` command, one file a subcommand."""

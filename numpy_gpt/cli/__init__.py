"""The command line: argument parsing and printing, one file for each command."""

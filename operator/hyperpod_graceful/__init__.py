"""The operator and the command line. Every module is internal: only the commands are promised."""

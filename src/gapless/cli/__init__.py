"""The command line: a thin layer over library calls. A command imports its libraries when it runs."""

"""The `ciou` command: it parses, calls the Python API and prints. That imports late, so help is quick."""

from ciou_plugin.cli.app import main as main

"""The project's scripts. A package, so that the tests import it and not the one that Detectron2 installs as `tools`."""

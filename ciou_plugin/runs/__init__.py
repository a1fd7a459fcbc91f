"""What a run is, whichever host carries it out: the protocol, the work folder and the processes."""

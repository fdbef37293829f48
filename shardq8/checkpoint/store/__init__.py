"""Files and folders on any file system, changed so that a kill loses nothing."""

"""Other libraries' private names, which are looked up on use, and the pickles of old releases."""

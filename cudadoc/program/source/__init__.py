"""The user's code: the cells that have run, who assigned what in them, and which frames are the user's own."""

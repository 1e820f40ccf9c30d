"""Plan one layer at a time: its moments on the way forward, and its slopes on the way back."""

"""The passes that turn a list of steps into the IR: prune, choose the products' tiles, fuse, allocate and lower."""

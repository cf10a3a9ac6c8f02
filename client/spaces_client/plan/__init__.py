"""From a view and the pieces that exist to a list of copies. Pure, with no I/O."""

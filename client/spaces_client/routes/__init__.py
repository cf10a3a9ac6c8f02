"""The ways in which bytes get from a holder into the reader's memory."""

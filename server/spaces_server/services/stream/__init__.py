"""The stream port, which sends bytes straight from published memory."""

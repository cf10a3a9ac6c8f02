"""Threads, deadlines and futures that stay correct under Ctrl-C, at exit and after a fork.

The library runs work on threads in three ways:

- `start_thread` gives one job a thread of its own, such as a listener or a save.
- `Workers` runs many short tasks on a pool.
- `prefetch` runs an iterator ahead of its consumer.
"""

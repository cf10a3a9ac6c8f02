"""The owner's side: registrations, updates, snapshots and messages between ranks."""

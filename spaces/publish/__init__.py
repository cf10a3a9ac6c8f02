"""The holder's side: registrations, updates and snapshots."""

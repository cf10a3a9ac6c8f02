"""The bytes that go between ranks, and the seconds that they take."""

"""The Example wire format and feature specs, as pure functions of bytes."""

"""What differs between remote stores: how a read is tied to one version, and who retries it."""

"""The `rl-bridge` command and all that only it needs. Nothing else imports this package."""

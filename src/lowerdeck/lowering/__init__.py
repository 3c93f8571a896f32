"""What lowering has in common on every target."""

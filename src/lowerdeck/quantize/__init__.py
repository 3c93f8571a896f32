"""One quantizer, for every target."""

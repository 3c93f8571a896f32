"""What a compile tells its user: as data, text, a page and a C header."""

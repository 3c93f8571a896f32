"""A small SSA form: immutable nodes that point at their operands."""

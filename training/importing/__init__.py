"""From traces, tables and recordings to cases."""

"""What people read: the live view, tables and reports."""

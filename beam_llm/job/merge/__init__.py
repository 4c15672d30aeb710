"""`table_operation="merge"` and `retry_errors`: jobs that send only what their output lacks."""

"""Delimited text and Excel workbooks."""

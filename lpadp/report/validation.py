"""A validation as tables for a terminal, and as plain data for JSON."""

from lpadp.report.summary import validation_data as validation_data
from lpadp.report.summary import validation_tables as validation_tables

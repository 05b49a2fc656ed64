"""The formats of what is stored: findings, the record of a cell, and reports."""

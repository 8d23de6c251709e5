"""A finished run as arrays: where it was read, what was read, and whose readings make floors."""

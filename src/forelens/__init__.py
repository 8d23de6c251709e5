"""Test whether a reasoning model holds words before it writes them."""

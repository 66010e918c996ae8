"""The files that an export copies. They import nothing from this package."""

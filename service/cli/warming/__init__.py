"""`hlokiln warm`: finding modules, having the service compile them, and reporting."""

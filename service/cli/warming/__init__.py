"""The steps of `hlokiln warm`: finding the modules, having the service compile them, and reporting the results."""

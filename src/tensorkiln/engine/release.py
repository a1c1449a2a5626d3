"""The version of the package, and the newest engine format that it reads."""

RELEASE = "0.1.0"
FORMAT_VERSION = 1

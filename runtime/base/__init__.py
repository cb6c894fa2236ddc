"""What the devices have in common: executables, back ends, profiles and files."""

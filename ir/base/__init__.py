"""What every layer speaks of: errors, element types, symbolic sizes and tensor types."""

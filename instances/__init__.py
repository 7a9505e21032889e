"""The bundled instance files."""

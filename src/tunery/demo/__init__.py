"""The bundled example: parcel-booking messages to JSON."""

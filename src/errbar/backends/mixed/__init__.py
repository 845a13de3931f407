"""Networks whose samples differ in architecture, and the fixed feature layers that they share."""

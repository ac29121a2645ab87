"""Operating points and outages of a grid: drawn at random or given, solved by Newton, and stored."""

"""Results as HTML, JUnit, JSON and text."""

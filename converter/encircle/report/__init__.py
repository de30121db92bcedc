"""The content of a report, and its forms for the terminal and the browser."""

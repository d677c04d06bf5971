"""The parts of reading a table: its file formats, its columns, and the questions that its labels answer."""

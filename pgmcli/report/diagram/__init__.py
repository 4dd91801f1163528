"""The plate diagram: its description, scene, layout, and a writer for each output format."""

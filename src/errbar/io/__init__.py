"""Table input and output: file formats, header and footer detection, and value parsing."""

"""Files and their contents: model directories, tensor encodings and readers, checksums and staging directories."""

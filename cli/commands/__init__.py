"""The commands and their flags. Importing these modules must not import torch."""

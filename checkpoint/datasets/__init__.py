"""Reads texts and chats for calibration and evaluation from a file, a directory or a Hub data set."""

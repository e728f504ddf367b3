"""What a caller asks for and gets: options, chat encoding, sampling, stopping, results."""

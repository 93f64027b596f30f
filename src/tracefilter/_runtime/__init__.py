"""One flagged call, under our jits and under other people's: its program, donation and waiting."""

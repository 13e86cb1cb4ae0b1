"""Every file is written through here: whole or not at all, and never over one of the user's."""

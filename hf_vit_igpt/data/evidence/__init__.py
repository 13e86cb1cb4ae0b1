"""What the files of a folder say about its images, whichever layout then reads them."""

"""`twopfl label`: a page on this machine that fills in a label-next list."""

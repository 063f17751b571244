"""What cudadoc knows of other libraries, one file for each. No adapter imports its library."""

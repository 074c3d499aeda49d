"""Process groups: finding one, exchanging bytes in it, and starting one."""

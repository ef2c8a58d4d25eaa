"""What every part needs of the machine: devices, files, the terminal and errors."""

"""What every other room needs: own faults, interrupts, folders, free memory, import hooks and torch's private names."""

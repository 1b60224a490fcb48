"""What relayq asks of the operating system: files, cores, memory and native code."""

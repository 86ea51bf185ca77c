"""One steward for all the runtimes on a shared journal."""

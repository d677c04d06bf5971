"""What this machine and this process have: threads, memory, a container's limits and NVIDIA cards."""

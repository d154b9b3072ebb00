"""What the schedules of every target share: the kernel IR, loop nests, and the emitters of single elements."""

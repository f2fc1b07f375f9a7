"""What the training scripts share: the device, the data threads, the loop and its checkpoints."""

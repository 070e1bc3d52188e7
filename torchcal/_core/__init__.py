"""What every layer needs: errors, blocks, precision, ranks, memory and bins."""

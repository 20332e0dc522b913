"""Building a judge: synthesize data, fine-tune, merge, distil."""
